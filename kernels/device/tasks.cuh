// For kernels whose warps take independent tasks: one each, or under an SM cap one after another.
#pragma once

#include "kernels/device/warp.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety {

// Calls `body(task)` with a whole warp, once the preceding kernel has ended.
template <class Body>
MOIETY_DEVICE void for_each_warp_task(u64 tasks, const Body& body) {
  const u32 warps = blockDim.x / kWarpSize;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (u64 task = u64{blockIdx.x} * warps + warp_index(); task < tasks; task += u64{gridDim.x} * warps)
    body(task);
}

}  // namespace moiety
