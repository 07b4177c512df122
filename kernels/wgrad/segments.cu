// Cuts a wgrad's groups into segments, and orders them so that the blocks finish close together. One block.
#include "configuration.h"  // generated: kIsQuantized
#include "kernels/common/tiles/tiling.h"
#include "kernels/device/groups.cuh"
#include "kernels/ptx/grid.cuh"
#include "kernels/wgrad/plan.h"

namespace moiety::wgrad {

extern __shared__ i32 numbers[];  // first each group's reach, and then each segment's rows

// By one warp, with a group in each lane.
MOIETY_DEVICE void cut(const Arguments& args) {
  const Groups groups = args.grouping();
  Counts counts{};
  i32 rows_before = 0, partials_before = 0, bands_before = 0;
  for (i32 first = 0; first < args.groups; first += kWarpSize) {
    const i32 group = first + lane_index();
    const i32 reach = greater(group < args.groups ? numbers[group] : 0, rows_before);
    const GroupRows own = rows_of_lane(groups, group, reach, rows_before);
    const i32 rows = own.size();
    const i32 pieces =
        rows > 0 ? (rows - 1) / args.longest + 1 : int{group < args.groups && !args.accumulates};
    const i32 partials = pieces > 1 ? pieces : 0;

    const i32 segments_end = counts.segments + running_sum(pieces);
    const i32 partials_end = partials_before + running_sum(partials);
    const i32 splits_end = counts.splits + running_sum(int{pieces > 1});
    for (i32 piece = 0; piece < pieces; ++piece) {
      const Run run =
          kIsQuantized ? split_rows(rows, pieces, piece, kBandRows) : Run::of(rows, pieces, piece);
      args.unordered[segments_end - pieces + piece] = {own.begin + static_cast<i32>(run.first),
                                                       static_cast<i32>(run.length), group,
                                                       pieces > 1 ? partials_end - pieces + piece : -1};
    }
    if (pieces > 1) args.splits[splits_end - 1] = {group, partials_end - pieces, pieces};
    if constexpr (kIsQuantized) {
      const i32 bands = ceil_div(rows, kBandRows), bands_end = bands_before + running_sum(bands);
      if (group < args.groups) args.banded[group] = {own.begin, own.end, bands_end - bands};
      bands_before = last_lane(bands_end);
    }
    counts.segments = last_lane(segments_end);
    counts.splits = last_lane(splits_end);
    partials_before = last_lane(partials_end);
    rows_before = last_lane(own.end);
  }
  if (lane_index() == 0) *args.counts = counts;
}

extern "C" __global__ void __launch_bounds__(kSegmentThreads)
    moiety_wgrad_segments(const __grid_constant__ Arguments args) {
  const auto thread = static_cast<i32>(threadIdx.x);
  const Groups groups = args.grouping();
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (i32 group = thread; group < args.groups; group += kSegmentThreads)
    numbers[group] = groups.reach(group, groups.entry(group), 0);
  __syncthreads();
  if (warp_index() == 0) cut(args);
  __syncthreads();

  const i32 segments = args.counts->segments;
  for (i32 index = thread; index < segments; index += kSegmentThreads)
    numbers[index] = args.unordered[index].rows;
  __syncthreads();
  for (i32 index = thread; index < segments; index += kSegmentThreads) {
    const i32 rows = numbers[index];
    i32 place = 0;
    for (i32 other = 0; other < segments; ++other) place += int{numbers[other] > rows - int{other < index}};
    args.segments[place] = args.unordered[index];
  }
}

}  // namespace moiety::wgrad
