// What the wgrad families share: which tile a number stands for, and where its sums go.
#pragma once

#include "configuration.h"  // generated: kSpec, and for a family kTactic
#include "kernels/common/tiles/banks.h"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/grid.cuh"
#include "kernels/wgrad/plan.h"

namespace moiety::wgrad {

constexpr bool kGathers = kSpec.gathered != Gathered::neither;

struct Task {
  Segment segment;  // its group is negative once there are no more tasks
  i32 first_m, first_n;
};

// The tiles of one segment are numbered in bands along n. Those in flight together then form a near-square,
// which shares the most through L2.
template <int kTileM, int kTileN>
MOIETY_DEVICE Task task_of(const Arguments& args, u32 number) {
  constexpr u32 kBand = 2048 / kTileN;
  const u32 tiles_m = ceil_div(args.m, kTileM), tiles_n = ceil_div(args.n, kTileN);
  const u32 segment = number / (tiles_m * tiles_n);
  if (segment >= static_cast<u32>(args.counts->segments)) return {{.group = -1}};
  const u32 tile = number - segment * tiles_m * tiles_n;
  const u32 band_start = tile / (kBand * tiles_m) * kBand;
  const u32 width = lesser(tiles_n - band_start, u32{kBand});
  const u32 within = tile - band_start * tiles_m;
  return {args.segments[segment], static_cast<i32>(within / width * kTileM),
          static_cast<i32>((band_start + within % width) * kTileN)};
}

// Each block's first task has its own number. All its threads call this for the next. They must not be using
// `word`, which is in shared memory.
MOIETY_DEVICE u32 draw_for_block(const Arguments& args, u32& word) {
  if (threadIdx.x == 0) word = gridDim.x + atomicAdd(&args.counts->tiles_drawn, 1);
  __syncthreads();
  const u32 number = word;
  __syncthreads();
  return number;
}

// As [m, n].
MOIETY_DEVICE Matrix out_matrix(const Arguments& args, i32 group) {
  const Matrix out = args.out.matrix(kSpec.output, group);
  return swaps(kSpec) ? Matrix{out.data, out.column_stride, out.row_stride} : out;
}

MOIETY_DEVICE Matrix partial_matrix(const Arguments& args, i32 partial) {
  float* const data = args.partials + i64{partial} * args.m * args.n;
  return runs_along_m(kSpec) ? Matrix{data, 1, args.m} : Matrix{data, args.n, 1};
}

// Calls `visit(i, m, n)` for each of `kCount` sums that lies in out. `place_of(i)` gives m and n in the tile.
template <int kCount, class PlaceOf, class Visit>
MOIETY_DEVICE void for_each_sum(const Arguments& args, const Task& task, const PlaceOf& place_of,
                                const Visit& visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int2 place = place_of(i);
    const i32 m = task.first_m + place.x, n = task.first_n + place.y;
    if (m < args.m && n < args.n) visit(i, m, n);
  }
}

// Stores them by single elements. What they are added to is read first, so that those loads are in flight
// together.
template <int kCount, class PlaceOf>
MOIETY_DEVICE void store_sums(const Arguments& args, const Task& task, const float* sums,
                              const PlaceOf& place_of) {
  if (task.segment.partial >= 0) {
    const Matrix partial = partial_matrix(args, task.segment.partial);
    return for_each_sum<kCount>(args, task, place_of,
                                [&](int i, i32 m, i32 n) { partial.store(DType::fp32, m, n, sums[i]); });
  }
  const Matrix out = out_matrix(args, task.segment.group);
  float old[kCount] = {};
  if constexpr (kSpec.accumulate)
    for_each_sum<kCount>(args, task, place_of,
                         [&](int i, i32 m, i32 n) { old[i] = out.load(kSpec.output, m, n); });
  for_each_sum<kCount>(args, task, place_of, [&](int i, i32 m, i32 n) {
    out.store(kSpec.output, m, n, kSpec.accumulate ? old[i] + sums[i] : sums[i]);
  });
}

}  // namespace moiety::wgrad
