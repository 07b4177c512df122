#include "src/ops/routing/route.h"

namespace moiety::ops {

Route::Route(const Backend& backend, const Problem& problem, Options options)
    : Plan(kName, backend), problem_(problem) {
  route_ = add("route", backend.route({problem.tokens, problem.experts, options.max_sms}));
  load({{DType::int32, {problem.tokens, problem.top_k}}, {DType::fp32, {problem.tokens, problem.top_k}}}, 0);
}

void Route::run(const Operands& operands, const moiety_launch& launch) const {
  route_->run(operands, launch.stream);
}

}  // namespace moiety::ops
