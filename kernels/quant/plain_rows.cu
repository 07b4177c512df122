// Grouped rows to plain 16-bit ones. A block takes one tile after another, and a thread one patch of it. Each
// warp finds the tile's group by itself.
#include "configuration.h"  // generated: kSpec
#include "kernels/device/groups.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::plain_rows {

// The group that has band `number`, or an empty one. A lane takes one group of every 32.
MOIETY_DEVICE Group group_of_band(const Params& p, i32 height, i32 number) {
  const Groups groups = p.grouping();
  i32 rows_before = 0;
  i32 bands_before = 0;
  for (i32 first = 0; first < p.groups; first += kWarpSize) {
    const i32 group = first + lane_index();
    const auto [begin, end] = rows_of_entry(groups, group, groups.entry(group), rows_before);
    const i32 bands = ceil_div(end - begin, height);
    const i32 bands_to_end = bands_before + running_sum(bands);
    if (const u32 later = __ballot_sync(kAllLanes, number < bands_to_end); later != 0) {
      const int lane = __ffs(static_cast<int>(later)) - 1;
      const auto of_lane = [&](i32 value) { return __shfl_sync(kAllLanes, value, lane); };
      return {of_lane(begin), of_lane(end), of_lane(bands_to_end - bands)};
    }
    rows_before = last_lane(end);
    bands_before = last_lane(bands_to_end);
  }
  return {};
}

extern "C" __global__ void __launch_bounds__(kThreads) moiety_plain_rows(const __grid_constant__ Params p) {
  const i32 height = band_rows(kSpec, p.scales);
  const i32 strips = ceil_div(p.columns, kTileColumns);
  // Adjacent lanes read adjacent memory. Either way a lane writes whole sectors.
  const auto thread = static_cast<i32>(threadIdx.x);
  const bool lanes_run_down = p.x.row_stride == 1;
  const i32 down = (lanes_run_down ? thread % kPatchesDown : thread / kPatchesAcross) * kPatchRows;
  const i32 across = (lanes_run_down ? thread / kPatchesDown : thread % kPatchesAcross) * kPatchColumns;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (i64 tile = blockIdx.x; tile < most_bands(p.rows, p.groups, height) * strips; tile += gridDim.x) {
    const auto band = static_cast<i32>(tile / strips);
    const Group group = group_of_band(p, height, band);
    if (group.begin == group.end) return;
    const i64 row = group.begin + i64{band - group.bands_before} * height + down;
    const i64 column = tile % strips * kTileColumns + across;
    if (down < height && row < group.end && column < p.columns)
      rewrite_patch(kSpec, p, group, static_cast<i32>(row), static_cast<i32>(column));
  }
}

}  // namespace moiety::plain_rows
