// The groups' rows, found by a whole warp.
#pragma once

#include "kernels/common/views/band.h"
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

// A lane takes one group of every 32.
MOIETY_DEVICE Band find_band(const Groups& groups, i32 number) {
  i32 rows_before = 0;
  i32 bands_before = 0;
  for (i32 first_group = 0; first_group <= groups.count; first_group += kWarpSize) {
    const i32 group = first_group + lane_index();
    const auto [begin, end] = rows_of_entry(groups, group, groups.entry_or_rest(group), rows_before);
    const i32 bands = ceil_div(end - begin, kBandRows);
    const i32 bands_to_end = bands_before + running_sum(bands);
    if (const u32 later = __ballot_sync(kAllLanes, number < bands_to_end); later != 0) {
      const int lane = __ffs(static_cast<int>(later)) - 1;
      const auto of_lane = [&](i32 value) { return __shfl_sync(kAllLanes, value, lane); };
      return Band::of(first_group + lane, of_lane(begin), of_lane(end), of_lane(bands_to_end - bands),
                      number);
    }
    rows_before = last_lane(end);
    bands_before = last_lane(bands_to_end);
  }
  return Band::spare(number);
}

}  // namespace moiety
