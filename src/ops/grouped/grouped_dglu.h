// The backward pass through a grouped GEMM and the activation before it: one GEMM step with a gradient, and
// then the sums that were asked for.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/dequantized_gemm.h"
#include "src/ops/inputs/expert_scalars.h"
#include "src/ops/inputs/plain_operand.h"

namespace moiety::ops {

class GroupedDglu final : public Plan {
 public:
  static constexpr const char* kName = "grouped_dglu";

  struct Problem {
    Device device;
    GemmProblem gemm;  // of plain rows and transposed weights: n is I, and k is H
    RowsForm dy;
    ScalarSource alpha_source, beta_source;
    bool separate_weights;
    bool sums_columns;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of rows", UpTo{p.gemm.rows}...);
      visit("the number of experts", p.gemm.groups...);
      visit("the number of w's columns", p.gemm.n...);
      visit("the number of dy's columns", p.gemm.k...);
      visit("dy's dtype", p.dy.type...);
      visit("the dtype of w's codes", p.gemm.spec.codes...);
      visit("the form of w's codes", p.gemm.spec.form...);
      visit("preactivation's dtype", p.gemm.spec.preactivation...);
      visit("alpha", p.alpha_source...);
      visit("alpha's dtype", p.gemm.spec.alpha...);
      visit("beta", p.beta_source...);
      visit("beta's dtype", p.gemm.spec.gradient.beta...);
      visit("row_scale's dtype", p.gemm.spec.row_scale...);
      visit("the activation", p.gemm.spec.gradient.activation...);
      visit("the gate layout", p.gemm.spec.gradient.layout...);
      visit("whether w is separate", p.separate_weights...);
      visit("whether d_row_scale is wanted", p.gemm.spec.gradient.sums_rows...);
      visit("whether d_bias is wanted", p.sums_columns...);
      visit("dy", p.dy.storage...);
      visit("w's transpose", p.gemm.spec.w_storage...);
      visit("preactivation or d_preactivation", p.gemm.spec.out_storage...);
    }
  };

  using Options = TacticOptions;

  struct Operands {
    i32 rows;
    ScaledRows dy;
    Weights w;  // as they are given
    IndexVector offsets;
    Matrix preactivation, d_preactivation, d_row_scale, d_bias;
    Vector row_scale;
    ExpertScalars alpha, beta;
    ActivationParams activation;
  };

  GroupedDglu(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  i32 out_columns() const;
  Matrix row_sums_in(std::byte* workspace) const { return {row_sums_room_.in(workspace), row_sum_parts_, 1}; }

  void multiply(const Operands& operands, std::byte* workspace, Stream stream) const;
  void upload(const Operands& operands, std::byte* workspace, Stream stream, GemmParams& params) const;
  void sum(const Operands& operands, std::byte* workspace, Stream stream) const;

  Problem problem_;
  const Step<UploadParams>* upload_ = nullptr;
  PlainOperand dy_;
  DequantizedGemm w_;
  const GemmStep* gemm_;
  const Step<RowSumParams>* row_sums_ = nullptr;
  const Step<ColumnSumParams>* column_sums_ = nullptr;
  i32 row_sum_parts_ = 0;
  Part<std::byte> dy_room_, w_room_;
  Part<float> row_sums_room_, column_sums_room_;
};

}  // namespace moiety::ops
