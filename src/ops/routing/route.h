// From logits to each token's experts and their weights: one step.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"

namespace moiety::ops {

class Route final : public Plan {
 public:
  static constexpr const char* kName = "route";

  // Dtypes, strides and the other settings may change from run to run.
  struct Problem {
    Device device;
    i32 tokens, experts, top_k;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of tokens", UpTo{p.tokens}...);
      visit("the number of experts", p.experts...);
      visit("top_k", p.top_k...);
    }
  };

  using Options = CapOption;
  using Operands = RouteParams;

  Route(const Backend& backend, const Problem& problem, Options options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  Problem problem_;
  const Step<RouteParams>* route_;
};

}  // namespace moiety::ops
