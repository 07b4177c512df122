// The grouped GEMM: an upload and a pass over x if the call needs them, then one GEMM step.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/expert_scalars.h"
#include "src/ops/inputs/recoded_input.h"

namespace moiety::ops {

class GroupedGemm final : public Plan {
 public:
  static constexpr const char* kName = "grouped_gemm";

  struct Problem {
    Device device;
    GemmProblem gemm;
    ScalarSource alpha_source;
    bool separate_weights;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of rows", UpTo{p.gemm.rows}...);
      visit("the number of experts", p.gemm.groups...);
      visit("the number of w's rows", p.gemm.n...);
      visit("the number of x's columns", p.gemm.k...);
      visit("x's dtype", p.gemm.spec.input...);
      visit("the dtype of w's codes", p.gemm.spec.codes...);
      visit("the form of w's codes", p.gemm.spec.form...);
      visit("the span of x_scale", p.gemm.spec.x_scales...);
      visit("fast_accumulation", p.gemm.spec.fast_accumulation...);
      visit("out's dtype", p.gemm.spec.output...);
      visit("preactivation's dtype", p.gemm.spec.preactivation...);
      visit("alpha", p.alpha_source...);
      visit("alpha's dtype", p.gemm.spec.alpha...);
      visit("bias's dtype", p.gemm.spec.bias...);
      visit("row_bias's dtype", p.gemm.spec.row_bias...);
      visit("row_scale's dtype", p.gemm.spec.row_scale...);
      visit("the activation", p.gemm.spec.activation...);
      visit("the gate layout", p.gemm.spec.layout...);
      visit("accumulate", p.gemm.spec.accumulate...);
      visit("whether w is separate", p.separate_weights...);
      visit("x", p.gemm.spec.x_storage...);
      visit("w", p.gemm.spec.w_storage...);
      visit("out", p.gemm.spec.out_storage...);
    }
  };

  using Options = TacticOptions;

  struct Operands {
    i32 rows;
    Matrix x;
    Weights w;
    IndexVector offsets;
    Matrix out, preactivation, bias, row_bias;
    ExpertScalars alpha;
    Vector row_scale;
    ActivationParams activation;
    InputScales x_scales;
  };

  GroupedGemm(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  void upload(const Operands& operands, std::byte* workspace, Stream stream, GemmParams& params) const;

  Problem problem_;
  const Step<UploadParams>* upload_ = nullptr;
  RecodedInput x_;
  Part<std::byte> x_room_;
  const GemmStep* gemm_;
};

}  // namespace moiety::ops
