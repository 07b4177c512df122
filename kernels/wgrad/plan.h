// How a GPU computes a wgrad: the launches and arguments that all families share. The kernels and the planner
// both read them here.
//
// A first launch cuts the groups into segments and orders them, longest first. The main one takes the tiles
// of each segment in turn. A group that is too long for one segment leaves a partial sum for each, and a last
// launch adds those in order.
#pragma once

#include "kernels/common/formats/plain_rows.h"
#include "kernels/common/steps/wgrad.h"
#include "kernels/common/views/band.h"
#include "kernels/common/views/tensor_map.h"

namespace moiety::wgrad {

// The kernels compute out[m, n] = a.T @ b, where only `a` can be gathered. So they may swap dy and x.
MOIETY_INLINE constexpr bool swaps(const WgradSpec& spec) { return spec.gathered == Gathered::x; }
MOIETY_INLINE constexpr bool runs_along_m(const WgradSpec& spec) {
  return (spec.out_storage == Storage::column_major) != swaps(spec);
}

struct alignas(kVectorBytes) Segment {
  i32 first_row, rows;
  i32 group;
  i32 partial;  // where its sum goes; negative for out itself
};

struct Split {
  i32 group, first_partial, partials;
};

struct alignas(kVectorBytes) Counts {
  u32 tiles_drawn;
  i32 segments, splits;
};

struct Arguments {
  TensorMap b_map, out_map;  // for a family that uses TMA
  Matrix a, b;
  const i32* gather;
  GroupSource offsets;
  Experts out;  // as the caller has it
  i32 rows, groups, m, n;
  i32 longest;  // the rows of a segment, at most
  bool accumulates;

  Counts* counts;
  Segment *unordered, *segments;
  Split* splits;
  float* partials;  // dense, in out's order

  // Only if it is quantized. A group is then cut only between its bands.
  InputScales a_scales, b_scales;
  bool swizzled;
  plain_rows::Group* banded;  // every group
  TensorMap a_map;

  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
};

constexpr int kSegmentThreads = 1024;
constexpr int kSumThreads = 256;

// The rows of every segment.
MOIETY_INLINE constexpr int segment_shared_bytes(int segments) {
  return segments * static_cast<int>(sizeof(i32));
}

// Operands lie in shared memory as they do in global memory, in swizzled boxes 128 bytes wide.
constexpr int kBoxColumns = 64;

// The scales of a stage that is in bands: one for each of its 128 lines of a, and then one for each square of
// b.
constexpr int kBandScaleBytes = kFp8Block * sizeof(float) + kVectorBytes;

}  // namespace moiety::wgrad
