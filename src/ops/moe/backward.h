// The layer's backward pass. With z the saved preactivation, a = activation(z) and s a row's routing weight:
//
//   sort       as in the forward pass: it is stable, so its rows are those of z
//   dglu       g = gather(dout) @ w2, and in its epilogue dz, s * a and parts of <g, a>
//   d_weights  <g, a> + <dout, bias2>
//   d_w2       gather(dout).T @ (s * a)
//   d_w1       dz.T @ gather(x)
//   d_x        a combine of dz @ w1
//
// and column sums for the biases. Neither a nor the experts' outputs were saved: <dout, a @ w2.T> is <g, a>.
// With `weight_on_input`, s leaves dglu, d_weights and d_w2 and scales x instead, so d_weights is
// <dz @ w1, x>. An adapter joins dglu or the GEMM of d_x, and has steps of its own; see LoraBackward.
// Each of the four products may be in FP8; see Fp8Weights, WgradProduct and DgluPass.
#pragma once

#include <string>

#include "src/ops/core/plan.h"
#include "src/ops/inputs/aligned_input.h"
#include "src/ops/inputs/backward_product.h"
#include "src/ops/inputs/wgrad_product.h"
#include "src/ops/moe/dglu_pass.h"
#include "src/ops/moe/lora_backward.h"
#include "src/ops/moe/problem.h"
#include "src/ops/moe/sort_scratch.h"

namespace moiety::ops {

// One of something for each gradient, in the order of the outputs.
template <class T>
struct ForGradients {
  T x, w1, w2, weights, bias1, bias2;
  ForFactors<T> lora1, lora2;

  bool operator==(const ForGradients&) const = default;
};

class FusedMoeBackward final : public Plan {
 public:
  static constexpr const char* kName = "fused_moe_backward";

  struct Problem {
    Device device;
    MoeProblem layer;  // with no `out`
    DType dout;
    Storage dout_storage, bias2_storage;
    ForGradients<DType> gradients;  // `none` for one that is not computed
    Storage d_x_storage, d_w1_storage, d_w2_storage;
    bool adds_to_d_w1, adds_to_d_w2;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      MoeProblem::properties(visit, p.layer...);
      visit("dout's dtype", p.dout...);
      visit("d_x's dtype", p.gradients.x...);
      visit("d_w1's dtype", p.gradients.w1...);
      visit("d_w2's dtype", p.gradients.w2...);
      visit("d_weights' dtype", p.gradients.weights...);
      visit("d_bias1's dtype", p.gradients.bias1...);
      visit("d_bias2's dtype", p.gradients.bias2...);
      for (int part = 0; part < kLoraParts; ++part) {
        for (const Side side : {Side::a, Side::b}) {
          visit("the dtype of a gradient of lora1", p.gradients.lora1[part][side]...);
          visit("the dtype of a gradient of lora2", p.gradients.lora2[part][side]...);
        }
      }
      visit("whether d_w1 is added to", p.adds_to_d_w1...);
      visit("whether d_w2 is added to", p.adds_to_d_w2...);
      visit("dout", p.dout_storage...);
      visit("bias2", p.bias2_storage...);
      visit("d_x", p.d_x_storage...);
      visit("d_w1", p.d_w1_storage...);
      visit("d_w2", p.d_w2_storage...);
    }
  };

  struct Options {
    std::string dglu_tactic, dx_tactic, wgrad_tactic;
    int max_sms = 0;

    bool operator==(const Options&) const = default;
  };

  struct Operands {
    MoeOperands layer;
    Matrix dout, d_x;
    Experts d_w1, d_w2;
    Matrix d_weights, d_bias1, d_bias2;
    Lora::Operands d_lora1, d_lora2;
  };

  FusedMoeBackward(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  // One call's state.
  struct Run;

  void choose_wgrads(const Options& options, bool offers_operands);
  void choose_dx(const Options& options);
  // The steps of w2's side, which read dout, and then those of w1's. The two share their memory.
  void add_down_steps(const Options& options);
  void add_up_steps(const Options& options);
  const Step<ColumnSumParams>* add_column_sums(const char* name, i32 columns, const Options& options);
  size_t lay_out_workspace(size_t uploaded_bytes);
  std::vector<Output> gradient_outputs() const;

  void upload(Run& run) const;
  LoraRun lora_run(const Run& run, const Projection& w, const Projection::Operands& operands) const;
  void run_down(Run& run) const;
  void run_up(Run& run) const;

  i32 planned_rows() const { return problem_.layer.tokens * problem_.layer.top_k; }
  // w2's gradient reads the activation, and so do those of its adapter.
  bool keeps_activation() const {
    return problem_.gradients.w2 != DType::none || has_any(problem_.gradients.lora2);
  }
  // Only a DgluPass can do without dz in 16 bits.
  bool writes_dz() const {
    return !quantizes_in_dglu_ || problem_.gradients.bias1 != DType::none ||
           (multiplies_by_w1() && !dx_.takes_offered_dy());
  }
  bool multiplies_by_w1() const {
    return problem_.gradients.x != DType::none ||
           (problem_.gradients.weights != DType::none && problem_.layer.weight_on_input);
  }
  i32 row_sum_parts() const {
    return dglu_pass_.present() ? dglu_pass_.row_sum_parts() : dglu_.row_sum_parts();
  }
  i32 intermediate() const { return problem_.layer.experts.intermediate(); }
  // Rows in the workspace are whole cache lines.
  Matrix rows_at(std::byte* room, i32 columns) const;
  size_t bytes_of_rows(i32 rows, i32 columns) const;

  Problem problem_;
  AlignedInput dout_, x_;
  LoraBackward lora1_, lora2_;
  const Step<SortParams>* sort_ = nullptr;
  const Step<UploadParams>* upload_ = nullptr;
  const Step<CombineParams>* convert_dout_ = nullptr;
  const Step<CombineParams>* scale_x_ = nullptr;
  const Step<CombineParams>* d_x_ = nullptr;
  BackwardProduct dglu_, dx_;
  i32 dglu_depth_ = 0;
  bool quantizes_in_dglu_ = false;
  DgluPass dglu_pass_;
  const Step<RowSumParams>* d_weights_ = nullptr;
  WgradProduct d_w1_, d_w2_;
  const Step<ColumnSumParams>* d_bias1_ = nullptr;
  const Step<ColumnSumParams>* d_bias2_ = nullptr;

  size_t column_sum_bytes_ = 0;
  SortScratch sorted_;
  Part<std::byte> uploaded_, scratch_, dz_, shrunk_;
  // These are `scratch_`, unless that holds dz in bands from the DgluPass on.
  Part<std::byte> d_w2_scratch_, column_sums_;
  // These lie in the room that w1's side then uses: first for x, and then for the rows of d_x.
  Part<std::byte> dout_copy_, fp8_dout_, activation_;
  Part<float> row_sums_;
  Part<std::byte> up_room_, fp8_dz_;
};

}  // namespace moiety::ops
