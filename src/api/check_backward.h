// The checks of moiety/backward.h.
#pragma once

#include "moiety/backward.h"
#include "src/api/check_moe.h"
#include "src/ops/grouped/grouped_sum.h"
#include "src/ops/moe/backward.h"
#include "src/ops/routing/route_backward.h"

namespace moiety::api {

Call<ops::FusedMoeBackward> check(const moiety_fused_moe_backward_args& args, Phase phase);
Call<ops::RouteBackward> check(const moiety_route_backward_args& args, Phase phase);
Call<ops::GroupedSum> check(const moiety_grouped_sum_args& args, Phase phase);

}  // namespace moiety::api
