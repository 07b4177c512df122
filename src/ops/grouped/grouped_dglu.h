// The backward pass through a grouped GEMM and the activation before it: one GEMM step with a gradient, and
// then the sums that were asked for.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/expert_scalars.h"
#include "src/ops/inputs/plain_operand.h"
#include "src/ops/inputs/transposed_gemm.h"
#include "src/ops/projection/projection.h"

namespace moiety::ops {

class GroupedDglu final : public Plan {
 public:
  static constexpr const char* kName = "grouped_dglu";

  struct Problem {
    Device device;
    i32 rows;
    Projection w;   // as in the forward pass: n is H, and k is I
    GemmSpec spec;  // of plain rows, but for what `w` says
    RowsForm dy;
    ScalarSource alpha_source, beta_source;

    bool sums_columns;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of rows", UpTo{p.rows}...);
      visit("the number of dy's columns", p.w.n...);
      visit("dy's dtype", p.dy.type...);
      Projection::properties(kOnlyProjection, visit, p.w...);
      visit("preactivation's dtype", p.spec.preactivation...);
      visit("alpha", p.alpha_source...);
      visit("alpha's dtype", p.spec.alpha...);
      visit("beta", p.beta_source...);
      visit("beta's dtype", p.spec.gradient.beta...);
      visit("row_scale's dtype", p.spec.row_scale...);
      visit("the activation", p.spec.gradient.activation...);
      visit("the gate layout", p.spec.gradient.layout...);
      visit("whether d_row_scale is wanted", p.spec.gradient.sums_rows...);
      visit("whether d_bias is wanted", p.sums_columns...);
      visit("dy", p.dy.storage...);
      visit("preactivation or d_preactivation", p.spec.out_storage...);
    }
  };

  using Options = TacticOptions;

  struct Operands {
    i32 rows;
    ScaledRows dy;
    Projection::Operands w;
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
  TransposedGemm w_;
  const GemmStep* gemm_;
  const Step<RowSumParams>* row_sums_ = nullptr;
  const Step<ColumnSumParams>* column_sums_ = nullptr;
  i32 row_sum_parts_ = 0;
  Part<std::byte> dy_room_, w_room_;
  Part<float> row_sums_room_, column_sums_room_;
};

}  // namespace moiety::ops
