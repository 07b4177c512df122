// From x, or from logits, to each token's experts and their weights. A shared expert's gate is a chooser with
// one expert.
#pragma once

#include <optional>

#include "src/ops/layer/linear.h"
#include "src/ops/routing/route.h"

namespace moiety::ops {

// Where a chooser leaves its results. Those with null data stay in the workspace.
struct Choices {
  Matrix logits, ids, weights;
};

class Chooser {
 public:
  // Without `linear`, a call brings the logits.
  Chooser(const Backend& backend, const Route::Problem& route, const std::optional<Linear::Problem>& linear,
          const Linear::Options& options, WorkspaceLayout& layout);

  // Returns `route` with its ids and weights. Of `linear`, only the tokens are read if there is none.
  RouteParams run(Linear::Operands linear, RouteParams route, const Choices& kept, std::byte* workspace,
                  const moiety_launch& launch) const;

  // Calls `visit(plan)` for each of its plans, in launch order.
  void each(const auto& visit) const {
    if (linear_) visit(*linear_);
    visit(route_);
  }

 private:
  std::optional<Linear> linear_;
  Route route_;
  Part<float> logits_, weights_;
  Part<i32> ids_;
};

}  // namespace moiety::ops
