// The router's backward pass. A warp takes a token, and each lane up to two of its choices.
#include "kernels/common/steps/route_gradient.h"

#include "kernels/common/steps/moe_launch.h"
#include "kernels/device/reduce.cuh"
#include "kernels/device/tasks.cuh"

namespace moiety {

static_assert(kMaxTopK == 2 * kWarpSize);

MOIETY_DEVICE Softmax softmax_of(const RouteGradientParams& p, i64 token) {
  Rank highest = kNoRank;
  for (i32 e = lane_index(); e < p.router.experts; e += kWarpSize)
    highest = greater(highest, rank_of(p.logit(token, e)));
  Softmax softmax{value_of(max_of_lanes(highest))};
  float sum = 0;
  for (i32 e = lane_index(); e < p.router.experts; e += kWarpSize) sum += softmax.term(p.logit(token, e));
  softmax.inverse_sum = 1 / sum_of_lanes(sum);
  return softmax;
}

MOIETY_DEVICE void differentiate(const RouteGradientParams& p, i64 token) {
  const Softmax softmax = p.router.score == Score::softmax ? softmax_of(p, token) : Softmax{};
  const RouteChoice low = p.choice(softmax, token, lane_index());
  const RouteChoice high = p.choice(softmax, token, kWarpSize + lane_index());
  RouteTotals totals{p.router.divisor(sum_of_lanes(low.score + high.score))};
  totals.mean = sum_of_lanes(low.d_weight * (low.score / totals.divisor) +
                             high.d_weight * (high.score / totals.divisor));
  const float low_part = p.own_part(low, totals);
  const float high_part = p.own_part(high, totals);

  for (i32 first = 0; first < p.router.experts; first += kWarpSize) {
    const i32 expert = first + lane_index();
    const bool inside = expert < p.router.experts;
    float sum = inside ? p.shared_part(softmax, totals, token, expert) : 0;
    for (int choice = 0; choice < p.router.top_k; ++choice) {
      const i32 id = __shfl_sync(kAllLanes, choice < kWarpSize ? low.id : high.id, choice % kWarpSize);
      const float part =
          __shfl_sync(kAllLanes, choice < kWarpSize ? low_part : high_part, choice % kWarpSize);
      if (id == expert) sum += part;
    }
    if (inside) p.d_logits.store(p.logits_type, token, expert, sum);
  }
}

extern "C" __global__ void __launch_bounds__(kCappedRowKernelThreads, 1)
    moiety_route_gradient(const __grid_constant__ RouteGradientParams p) {
  for_each_warp_task(p.tokens, [&](u64 token) { differentiate(p, static_cast<i64>(token)); });
}

}  // namespace moiety
