// Turns tile numbers into tiles, straight from the offsets: there is no table to build, and no launch to
// build it.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/common/steps/gemm.h"
#include "kernels/common/tiles/tiling.h"
#include "kernels/device/groups.cuh"

namespace moiety {

// A kernel's argument: that of the GEMM, and then that of a shared expert which joins it.
template <class Argument>
struct Joined {
  Argument parts[kSpec.joins_shared ? 2 : 1];

  MOIETY_DEVICE const Argument& routed() const { return parts[0]; }
  MOIETY_DEVICE const Argument& shared() const { return parts[kSpec.joins_shared ? 1 : 0]; }
  MOIETY_DEVICE const Argument& of(const Tile& tile) const {
    return parts[kSpec.joins_shared && tile.shared ? 1 : 0];
  }
};

MOIETY_DEVICE u32 column_tiles_of(const GemmParams& p, TileShape shape) {
  return ceil_div(p.columns - p.first_column, shape.columns);
}

// A joined shared expert's tiles have the first numbers: they are the tallest, and may be the longest.
struct SharedTiles {
  const GemmParams& p;
  TileShape shape;

  MOIETY_DEVICE u32 count() const {
    return kSpec.joins_shared ? row_tiles(shape, p.rows) * column_tiles_of(p, shape) : 0;
  }

  MOIETY_DEVICE Tile operator[](u32 number) const {
    Tile tile = tile_of(shape, column_tiles_of(p, shape), 0, 0, p.rows, number);
    tile.first_column += p.first_column;
    tile.shared = true;
    return tile;
  }
};

// The others are numbered group by group. A warp holds a window of 32 groups, one in each lane, and slides it
// forward as the numbers grow.
class Schedule {
 public:
  MOIETY_DEVICE Schedule(const GemmParams& params, TileShape shape) : Schedule(params, params, shape) {}

  MOIETY_DEVICE Schedule(const GemmParams& params, const GemmParams& shared, TileShape shape)
      : params_(params),
        shared_{shared, shape},
        shape_(shape),
        column_tiles_(column_tiles_of(params, shape)) {
    rows_end_ = params.grouping().start();
    fetch_next_window();
  }

  // Called by a whole warp, with numbers that never decrease.
  MOIETY_DEVICE Tile tile(u32 number) {
    if (kSpec.joins_shared && number < shared_.count()) return shared_[number];
    number -= shared_.count();
    while (is_past_window(number)) {
      if (is_last_window()) return {.group = -1, .first_row = last_lane(rows_end_)};
      slide();
    }
    const int lane =
        __ffs(static_cast<int>(__ballot_sync(kAllLanes, number - first_tile_ < tiles_in(rows_)))) - 1;
    const i32 rows = __shfl_sync(kAllLanes, rows_, lane);
    const i32 first_row = __shfl_sync(kAllLanes, rows_end_, lane) - rows;
    const u32 index = number - __shfl_sync(kAllLanes, first_tile_, lane);
    Tile tile = tile_of(shape_, column_tiles_, first_group_ + lane, first_row, rows, index);
    tile.first_column += params_.first_column;
    return tile;
  }

 private:
  MOIETY_DEVICE u32 tiles_in(i32 rows) const { return row_tiles(shape_, rows) * column_tiles_; }

  // Before SM90 it takes a vote to show ptxas that the lanes agree. It would otherwise use no uniform
  // register in any loop over tiles.
  MOIETY_DEVICE bool is_past_window(u32 number) const {
    return __CUDA_ARCH__ < 900 ? __any_sync(kAllLanes, number >= window_end_) != 0 : number >= window_end_;
  }

  MOIETY_DEVICE bool is_last_window() const { return first_group_ + kWarpSize >= params_.groups; }

  // The load is in flight while the present window is used.
  MOIETY_DEVICE void fetch_next_window() {
    next_entry_ = params_.grouping().entry(first_group_ + kWarpSize + lane_index());
  }

  MOIETY_DEVICE void slide() {
    const Groups groups = params_.grouping();
    const i32 rows_before = last_lane(rows_end_);
    first_group_ += kWarpSize;
    const i32 group = first_group_ + lane_index();
    const i32 reach = groups.reach(group, next_entry_, rows_before);
    fetch_next_window();

    const GroupRows own = rows_of_lane(groups, group, reach, rows_before);
    rows_end_ = own.end;
    rows_ = own.size();
    const u32 tiles = tiles_in(rows_);
    const u32 tiles_through_lane = running_sum(tiles);
    first_tile_ =
        window_end_ + (is_last_window() ? tiles_of_taller_groups(tiles) : tiles_through_lane - tiles);
    window_end_ += last_lane(tiles_through_lane);
  }

  // The last window goes from the tallest tiles to the shortest, so that the blocks finish close together.
  MOIETY_DEVICE u32 tiles_of_taller_groups(u32 tiles) const {
    const u32 height = tiles == 0 ? 0 : rows_ / row_tiles(shape_, rows_);
    const u32 precedence = height * kWarpSize + (kWarpSize - 1 - lane_index());
    u32 before = 0;
#pragma unroll 4
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const u32 their_tiles = __shfl_sync(kAllLanes, tiles, lane);
      if (__shfl_sync(kAllLanes, precedence, lane) > precedence) before += their_tiles;
    }
    return before;
  }

  const GemmParams& params_;
  SharedTiles shared_;
  TileShape shape_;
  u32 column_tiles_;
  i32 first_group_ = -kWarpSize;
  u32 window_end_ = 0;  // the first number past its tiles
  // Of this lane's group:
  i32 rows_ = 0, rows_end_ = 0;
  u32 first_tile_ = 0;
  i64 next_entry_;
};

// A cluster's first tile, before the previous kernel has ended. Counts are most likely there already, and any
// that are not still give a valid tile. Offsets are not, so every group is taken to have one run of rows.
MOIETY_DEVICE Tile likely_first_tile(const GemmParams& p, const GemmParams& joined, TileShape shape,
                                     u32 cluster) {
  const SharedTiles shared{joined, shape};
  const u32 number = cluster - shared.count();
  if (kSpec.joins_shared && cluster < shared.count()) return shared[cluster];
  if constexpr (kSpec.up_from_counts) return Schedule(p, shape).tile(number);
  const u32 column_tiles = ceil_div(p.columns, shape.columns);
  return {.group = static_cast<i32>(number / column_tiles),
          .first_column = static_cast<i32>(number % column_tiles) * shape.columns};
}

// A cluster's first tile has its own number. A loader draws later ones as late as possible, when the previous
// tile's last load has been issued: the ring is full then, and hides the round trip to the counter. With no
// counter, clusters take turns.
template <int kCluster>
MOIETY_DEVICE u32 draw_tile_number(u32* counter, u32 previous) {
  const u32 clusters = gridDim.x / kCluster;
  if (counter == nullptr) return previous + clusters;
  return clusters + first_lane(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
}

}  // namespace moiety
