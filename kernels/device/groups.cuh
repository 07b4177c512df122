// The groups' rows, found by a whole warp.
#pragma once

#include "kernels/common/views/groups.h"
#include "kernels/device/reduce.cuh"
#include "kernels/device/warp.cuh"

namespace moiety {

// The lanes hold 32 consecutive groups, each with its own `group` and its Groups::reach. `before` is where
// the group before lane 0's ends.
MOIETY_DEVICE GroupRows rows_of_lane(const Groups& groups, i32 group, i32 reach, i32 before) {
  const i32 end = running_max(reach);
  const i32 previous_end = __shfl_up_sync(kAllLanes, end, 1);
  return groups.between(group, lane_index() == 0 ? before : previous_end, end);
}

// The same from each lane's Groups::entry.
MOIETY_DEVICE GroupRows rows_of_entry(const Groups& groups, i32 group, i64 entry, i32 before) {
  return rows_of_lane(groups, group, groups.reach(group, entry, before), before);
}

// Where the first `count` groups end.
MOIETY_DEVICE i32 end_of_first(const Groups& groups, i32 count) {
  i32 end = groups.start();
  for (i32 group = lane_index(); group < count; group += kWarpSize) end = groups.after(end, group).end;
  return static_cast<i32>(max_of_lanes(end));
}

}  // namespace moiety
