// The layer: sort, the up GEMM with its gather and activation, the down GEMM, and combine, for each chunk of
// tokens in turn. A small batch takes only two steps, one for each GEMM. Quantized weights may add a pass
// before either GEMM; see RecodedInput. A call that saves for the backward pass is sorted, and in one chunk.
#pragma once

#include <string>

#include "src/ops/core/host_block.h"
#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/aligned_input.h"
#include "src/ops/inputs/recoded_input.h"
#include "src/ops/moe/sort_scratch.h"

namespace moiety::ops {

class FusedMoe final : public Plan {
 public:
  static constexpr const char* kName = "fused_moe";

  struct Problem {
    Device device;
    i32 tokens, top_k, experts, hidden;
    i32 w1_rows;
    DType input, output, weights, bias1, bias2;
    Activation activation;
    GateLayout layout;
    bool separate_w1, separate_w2;
    Storage x_storage, w1_storage, w2_storage, out_storage;
    bool weight_on_input;             // a slot's weight scales its x, and not its output
    DType expert_activation, addend;  // `none` if absent
    // `none` for an operand that is not quantized. With a quantized x, `input` is only the activations'
    // dtype.
    DType x_codes, w1_codes, w2_codes;
    WeightForm w1_form, w2_form;
    ScaleSpan x_scales;  // of a quantized x
    bool fast_accumulation;
    bool static_hidden_scale;
    bool saves;  // the preactivation, in the dtype `input`
    Storage preactivation_storage;

    DType x_type() const { return x_codes != DType::none ? x_codes : input; }

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of tokens", UpTo{p.tokens}...);
      visit("the number of ids' columns", p.top_k...);
      visit("the number of experts", p.experts...);
      visit("the number of x's columns", p.hidden...);
      visit("the activation", p.activation...);
      visit("the gate layout", p.layout...);
      visit("the number of w1's rows", p.w1_rows...);
      visit("x's dtype", p.x_type()...);
      visit("the dtype of w1's codes", p.w1_codes...);
      visit("the dtype of w2's codes", p.w2_codes...);
      visit("the form of w1's codes", p.w1_form...);
      visit("the form of w2's codes", p.w2_form...);
      visit("the span of x_scale", p.x_scales...);
      visit("fast_accumulation", p.fast_accumulation...);
      visit("whether hidden_scale is given", p.static_hidden_scale...);
      visit("out's dtype", p.output...);
      visit("weights' dtype", p.weights...);
      visit("bias1's dtype", p.bias1...);
      visit("bias2's dtype", p.bias2...);
      visit("whether w1 is separate", p.separate_w1...);
      visit("whether w2 is separate", p.separate_w2...);
      visit("x", p.x_storage...);
      visit("w1", p.w1_storage...);
      visit("w2", p.w2_storage...);
      visit("out", p.out_storage...);
      visit("weight_on_input", p.weight_on_input...);
      visit("expert_activation's dtype", p.expert_activation...);
      visit("the addend's dtype", p.addend...);
      visit("whether the preactivation is saved", p.saves...);
      visit("preactivation", p.preactivation_storage...);
    }
  };

  struct Options {
    size_t max_workspace_bytes;  // 0 for no cap
    std::string up_tactic, down_tactic;
    int max_sms = 0;
    bool batch_invariant = false;

    bool operator==(const Options&) const = default;
  };

  struct Operands {
    i32 tokens;
    Matrix x;
    Weights w1, w2;
    IndexMatrix ids;  // this, `weights` and the map are as in Slots
    Matrix weights, out, bias1, bias2;
    IndexVector expert_map;
    i64 map_size, first_expert;
    ActivationParams activation;
    Matrix expert_activation;  // [E,3], as in GemmParams
    Matrix addend;             // [T,H], added to each sum. Storage::row_major if H is a multiple of 8
    // Where 16-bit rows are quantized, for w1 and for w2, each is absent or one static value.
    InputScales x_scales, hidden_scale;
    Matrix preactivation;
  };

  FusedMoe(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(Operands operands, const moiety_launch& launch) const;

  // Those of `tokens` tokens from `first` on.
  static Slots slots_of(const Problem& p, const Operands& operands, i32 first, i32 tokens);

 private:
  // The workspace for one chunk of tokens. It is the same on every back end.
  struct Scratch {
    Scratch(const Problem& problem, i32 chunk_tokens);

    i32 tokens;
    i32 intermediate;
    i64 hidden_stride, y_stride;
    size_t table_bytes = 0;
    size_t bytes = 0;
    Part<std::byte> tables, x, hidden, fp8_hidden, y;
    SortScratch sort;
  };

  // A chunk's operands, as both ways of running it take them.
  struct Chunk {
    Slots slots;
    GemmParams up, down;
    Matrix out, addend;
  };

  static i32 chunk_tokens(const Problem& problem, size_t max_workspace_bytes);
  void add_sorted_steps(GemmProblem up, GemmProblem down, const Options& options);

  void upload_tables(Weights& w1, Weights& w2, std::byte* workspace, Stream stream) const;
  Chunk chunk_of(const Operands& operands, i32 first, i32 tokens, std::byte* workspace) const;
  void run_small_batch(Chunk& chunk, Stream stream) const;
  void run_sorted(Chunk& chunk, std::byte* workspace, Stream stream) const;

  Problem problem_;
  Scratch scratch_;
  AlignedInput x_;
  RecodedInput recoded_x_, recoded_hidden_;
  bool up_requantizes_ = false;
  bool overlaps_gemms_ = false;
  const Step<UploadParams>* upload_ = nullptr;
  // Either these two,
  const Step<SmallBatchParams>* small_up_ = nullptr;
  const Step<SmallBatchParams>* small_down_ = nullptr;
  // or these four.
  const Step<SortParams>* sort_ = nullptr;
  const GemmStep* up_ = nullptr;
  const GemmStep* down_ = nullptr;
  const Step<CombineParams>* combine_ = nullptr;
};

}  // namespace moiety::ops
