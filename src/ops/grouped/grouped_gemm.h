// The grouped GEMM: an upload and passes over w and x if the call needs them, then one GEMM step.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/expert_scalars.h"
#include "src/ops/inputs/fp8_weights.h"
#include "src/ops/inputs/ordered_input.h"
#include "src/ops/inputs/recoded_input.h"

namespace moiety::ops {

class GroupedGemm final : public Plan {
 public:
  static constexpr const char* kName = "grouped_gemm";

  struct Problem {
    Device device;
    i32 rows;
    Projection w;
    GemmSpec spec;  // but for what `w` says
    ScalarSource alpha_source;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of rows", UpTo{p.rows}...);
      visit("the number of x's columns", p.w.k...);
      visit("x's dtype", p.spec.input...);
      Projection::properties(kOnlyProjection, visit, p.w...);
      visit("out's dtype", p.spec.output...);
      visit("preactivation's dtype", p.spec.preactivation...);
      visit("alpha", p.alpha_source...);
      visit("alpha's dtype", p.spec.alpha...);
      visit("row_bias's dtype", p.spec.row_bias...);
      visit("row_scale's dtype", p.spec.row_scale...);
      visit("the activation", p.spec.activation...);
      visit("the gate layout", p.spec.layout...);
      visit("accumulate", p.spec.accumulate...);
      visit("x", p.spec.x_storage...);
      visit("out", p.spec.out_storage...);
    }
  };

  using Options = TacticOptions;

  struct Operands {
    i32 rows;
    Matrix x;
    Projection::Operands w;
    IndexVector offsets;
    Matrix out, preactivation, row_bias;
    ExpertScalars alpha;
    Vector row_scale;
    ActivationParams activation;
    IndexVector adapters;
  };

  GroupedGemm(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  void upload(const Operands& operands, std::byte* workspace, Stream stream, GemmParams& params) const;

  Problem problem_;
  const Step<UploadParams>* upload_ = nullptr;
  Fp8Weights fp8_;
  RecodedInput x_;
  OrderedInput ordered_x_;
  const LoraStep* shrink_ = nullptr;
  Part<std::byte> fp8_room_, x_room_, ordered_x_room_, shrunk_;
  const GemmStep* gemm_;
};

}  // namespace moiety::ops
