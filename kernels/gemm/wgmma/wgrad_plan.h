// The wgmma wgrad's tile and shared memory. The kernel and the planner both read them here.
#pragma once

#include "kernels/common/tiles/channel_sizes.h"
#include "kernels/wgrad/plan.h"

namespace moiety::wgrad {

struct WgmmaTactic {
  static constexpr int kTileM = 128, kTileN = 256, kDepth = 64;
  static constexpr int kConsumers = kTileM / kBoxColumns;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads, kBlocksPerSm = 1;
  static constexpr int kEvenRegisters = 65536 / kThreads / 8 * 8;  // before the warpgroups trade them
  static constexpr int kBoxBytes = kDepth * kCacheLineBytes;

  int stages;
  int cluster;    // blocks that share b, and lie side by side along m: 1 or 2
  int slices;     // boxes of out that each consumer stages for TMA. With none, threads store it
  bool in_bands;  // see WgradSpec. A stage is then twice as deep, in the same bytes

  // Offsets in shared memory. The stages start at 0, each with a and then b.
  static MOIETY_INLINE constexpr int stage_bytes() { return (kTileM + kTileN) / kBoxColumns * kBoxBytes; }
  MOIETY_INLINE constexpr int staging() const { return stages * stage_bytes(); }
  MOIETY_INLINE constexpr int scales() const { return staging() + kConsumers * slices * kBoxBytes; }
  MOIETY_INLINE constexpr int tasks() const { return scales() + (in_bands ? stages * kBandScaleBytes : 0); }
  MOIETY_INLINE constexpr int task_ready() const { return tasks() + kQueueDepth * kVectorBytes; }
  MOIETY_INLINE constexpr int full() const { return task_ready() + kQueueDepth * kBarrierBytes; }
  MOIETY_INLINE constexpr int empty() const { return full() + stages * kBarrierBytes; }
  MOIETY_INLINE constexpr int shared_bytes() const { return empty() + stages * kBarrierBytes; }
};

}  // namespace moiety::wgrad
