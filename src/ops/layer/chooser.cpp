#include "src/ops/layer/chooser.h"

namespace moiety::ops {

Chooser::Chooser(const Backend& backend, const Route::Problem& route,
                 const std::optional<Linear::Problem>& linear, const Linear::Options& options,
                 WorkspaceLayout& layout)
    : route_(backend, route, {options.max_sms}),
      logits_(layout.reserve<float>(linear ? aligned_elements(DType::fp32, route.tokens, route.experts) : 0)),
      weights_(layout.reserve<float>(static_cast<size_t>(route.tokens) * route.top_k)),
      ids_(layout.reserve<i32>(static_cast<size_t>(route.tokens) * route.top_k)) {
  if (linear) linear_.emplace(backend, *linear, options);
}

RouteParams Chooser::run(Linear::Operands linear, RouteParams route, const Choices& kept,
                         std::byte* workspace, const moiety_launch& launch) const {
  const auto either = [](const Matrix& given, const Matrix& own) {
    return given.data != nullptr ? given : own;
  };
  if (linear_) {
    linear.out = either(kept.logits, aligned_rows(logits_.in(workspace), DType::fp32, route.router.experts));
    linear_->run(linear, launch);
    route.logits = linear.out;
    route.logits_type = DType::fp32;
  }
  route.tokens = linear.tokens;
  route.ids = either(kept.ids, {ids_.in(workspace), route.router.top_k, 1});
  route.weights = either(kept.weights, {weights_.in(workspace), route.router.top_k, 1});
  route_.run(route, launch);
  return route;
}

}  // namespace moiety::ops
