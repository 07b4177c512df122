// The router, as kernels/common/steps/route.h defines it, and its gradient.
#pragma once

#include "kernels/common/steps/route_gradient.h"

namespace moiety::cpu {

void route_tokens(const RouteParams& p);
void differentiate_routes(const RouteGradientParams& p);

}  // namespace moiety::cpu
