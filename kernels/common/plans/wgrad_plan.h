// How a GPU computes a wgrad: its tactics, shared memory and arguments. The kernels and the planner both read
// them here.
//
// A first launch cuts the groups into segments and orders them, longest first. The main one takes the tiles
// of each segment in turn. A group that is too long for one segment leaves a partial sum for each, and a last
// launch adds those in order.
#pragma once

#include "kernels/common/steps/wgrad.h"
#include "kernels/common/tiles/channel_sizes.h"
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
  TensorMap b_map, out_map;  // of the wgmma family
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

struct WgmmaTactic {
  static constexpr int kTileM = 128, kTileN = 256, kDepth = 64;
  static constexpr int kConsumers = kTileM / kBoxColumns;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kBoxBytes = kDepth * kCacheLineBytes;
  static constexpr int kStageBytes = (kTileM + kTileN) / kBoxColumns * kBoxBytes;

  int stages;
  int cluster;  // blocks that share b, and lie side by side along m: 1 or 2
  int slices;   // boxes of out that each consumer stages for TMA. With none, threads store it

  // Offsets in shared memory. The stages start at 0, each with a and then b.
  MOIETY_INLINE constexpr int staging() const { return stages * kStageBytes; }
  MOIETY_INLINE constexpr int tasks() const { return staging() + kConsumers * slices * kBoxBytes; }
  MOIETY_INLINE constexpr int task_ready() const { return tasks() + kQueueDepth * kVectorBytes; }
  MOIETY_INLINE constexpr int full() const { return task_ready() + kQueueDepth * kBarrierBytes; }
  MOIETY_INLINE constexpr int empty() const { return full() + stages * kBarrierBytes; }
  MOIETY_INLINE constexpr int shared_bytes() const { return empty() + stages * kBarrierBytes; }
};

struct MmaTactic {
  static constexpr int kTileM = 128, kTileN = 128, kDepth = 32;
  static constexpr int kThreads = 128, kBlocksPerSm = 2;
  static constexpr int kBoxBytes = kDepth * kCacheLineBytes;
  static constexpr int kStageBytes = (kTileM + kTileN) / kBoxColumns * kBoxBytes;

  int stages;

  MOIETY_INLINE constexpr int shared_bytes() const { return stages * kStageBytes; }
};

struct SimtTactic {
  static constexpr int kTileM = 64, kTileN = 64, kDepth = 16;
  static constexpr int kThreads = 256, kBlocksPerSm = 2;
  static constexpr int kPitch = kTileM + 4;

  static MOIETY_INLINE constexpr int shared_bytes() {
    return 2 * kDepth * kPitch * static_cast<int>(sizeof(float));
  }
};

}  // namespace moiety::wgrad
