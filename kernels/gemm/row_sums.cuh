#pragma once

#include "kernels/common/steps/gemm.h"
#include "kernels/device/warp.cuh"

namespace moiety {

// Adds up the `own` of each run of `kLanes` lanes, as part `part` of their row's sum; see GradientSpec.
// Called by whole warps, also for rows that are not `wanted`.
template <int kLanes>
MOIETY_DEVICE void store_row_sum(const GemmSpec& spec, const GemmParams& p, bool wanted, i32 row, i32 part,
                                 float own) {
  if (!spec.gradient.sums_rows) return;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) own += __shfl_xor_sync(kAllLanes, own, distance);
  if (wanted && lane_index() % kLanes == 0) p.row_sums.store(DType::fp32, row, part, own);
}

}  // namespace moiety
