// From the gradient of the routing weights to that of the logits: one step.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"

namespace moiety::ops {

class RouteBackward final : public Plan {
 public:
  static constexpr const char* kName = "route_backward";

  // Everything else may change from run to run.
  struct Problem {
    Device device;
    i32 tokens, experts;
    DType logits;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of tokens", UpTo{p.tokens}...);
      visit("the number of experts", p.experts...);
      visit("logits' dtype", p.logits...);
    }
  };

  using Options = CapOption;
  using Operands = RouteGradientParams;

  RouteBackward(const Backend& backend, const Problem& problem, Options options)
      : Plan(kName, backend),
        problem_(problem),
        step_(add("d_logits", backend.route_gradient({problem.tokens, options.max_sms}))) {
    load({{problem.logits, {problem.tokens, problem.experts}}}, 0);
  }

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const {
    step_->run(operands, launch.stream);
  }

 private:
  Problem problem_;
  const Step<RouteGradientParams>* step_;
};

}  // namespace moiety::ops
