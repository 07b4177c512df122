#pragma once

#include "kernels/common/views/operands.h"
#include "kernels/device/reduce.cuh"
#include "kernels/device/warp.cuh"

namespace moiety {

MOIETY_DEVICE i32 clamped_offset(const IndexVector& offsets, i32 group, i32 least, i32 rows) {
  return static_cast<i32>(lesser<i64>(greater<i64>(offsets[group], least), rows));
}

// Where the first `groups` groups end, with each offset clamped into [previous end, rows]. Called by a whole
// warp.
MOIETY_DEVICE i32 end_of_groups(const IndexVector& offsets, i32 groups, i32 rows) {
  i32 end = 0;
  for (i32 group = lane_index(); group < groups; group += kWarpSize)
    end = clamped_offset(offsets, group, end, rows);
  return static_cast<i32>(max_of_lanes(end));
}

}  // namespace moiety
