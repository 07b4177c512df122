// The epilogue of a layer's dGLU as a pass of its own, which quantizes for both wgrads and for dx; see
// kernels/common/steps/dglu_squares.h. The GEMM before it writes only its sums.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/moe/problem.h"

namespace moiety::ops {

class DgluPass {
 public:
  // A square of gates must be one block of dz's scales, and its ups another.
  static bool fits(const MoeProblem& p) {
    const bool in_halves = !is_gated(p.experts.activation) || p.experts.layout <= GateLayout::up_gate;
    return in_halves && p.experts.intermediate() % squares::kSide == 0 &&
           p.preactivation_storage == Storage::row_major;
  }

  // What is left of the `gradient` GEMM.
  static GemmSpec sums_of(const GemmSpec& gradient) {
    return {.input = gradient.input,
            .output = squares::kDgluSums,
            .gather = gradient.gather,
            .x_storage = gradient.x_storage,
            .w_storage = gradient.w_storage,
            .out_storage = Storage::row_major};
  }

  DgluPass() = default;
  DgluPass(Steps& steps, const GemmProblem& gradient, const squares::DgluSpec& spec)
      : step_(steps.add("differentiate and turn",
                        steps.backend().dglu_squares({gradient.spec, spec, gradient.groups, gradient.rows,
                                                      gradient.n, gradient.max_sms}))),
        row_sum_parts_(gradient.n / squares::kSide) {}

  bool present() const { return step_ != nullptr; }
  i32 row_sum_parts() const { return row_sum_parts_; }

  // The sums lie where `gradient` would keep the activations.
  void run(GemmParams gradient, const recode::Params& dz_by_rows, const squares::Image& turned_dz,
           const squares::Image& turned_activations, Stream stream) const {
    gradient.x = gradient.kept_activation;
    step_->run({gradient, {{dz_by_rows.out}, {dz_by_rows.out_scales}}, turned_dz, turned_activations},
               stream);
  }

 private:
  const Step<squares::DgluParams>* step_ = nullptr;
  i32 row_sum_parts_ = 0;
};

}  // namespace moiety::ops
