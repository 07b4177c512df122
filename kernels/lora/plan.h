// How the adapters' two kernels divide their work. They and the host both read it here.
#pragma once

#include "kernels/common/steps/gemm.h"

namespace moiety::lora {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// What a lane takes of a row at a time. A width must be a multiple of it for rows to be read in vectors.
constexpr int kRunLength = 8;

// A block takes one step of the rank, for so many rows of a shrink, or for strips of so many columns of a
// gradient.
constexpr int kShrinkRows = 32;
constexpr int kGradientColumns = 64;

// The warps' sums meet in shared memory. The padding spreads what a warp writes at once over the banks.
using ShrinkSums = float[kWarps][kShrinkRows][kRankStep + 4];
using GradientSums = float[kWarps][kGradientColumns][kRankStep + 1];

// At most. Blocks beyond these share out each tile's adapters.
MOIETY_INLINE constexpr i64 shrink_tiles(i32 rows, i32 groups, i32 shrunk_columns) {
  return (i64{lesser(groups, rows)} + rows / kShrinkRows) * (shrunk_columns / kRankStep);
}

// How many of a gradient's warps share out a group's rows. With fewer, a block takes more strips side by
// side.
MOIETY_INLINE constexpr int row_warps_for(i32 rows, i32 matrices) {
  int warps = 1;
  while (warps < kWarps && rows / matrices > warps * 2 * kWarpSize) warps *= 2;
  return warps;
}
MOIETY_INLINE constexpr i32 block_columns(int row_warps) { return kWarps / row_warps * kGradientColumns; }

MOIETY_INLINE constexpr i64 gradient_tasks(i32 adapters, i32 matrices, i32 width, i32 shrunk_columns,
                                           int row_warps) {
  return i64{adapters} * matrices * ceil_div(width, block_columns(row_warps)) * (shrunk_columns / kRankStep);
}

}  // namespace moiety::lora
