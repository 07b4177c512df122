// The mma wgrad's tile and shared memory. The kernel and the planner both read them here.
#pragma once

#include "kernels/wgrad/plan.h"

namespace moiety::wgrad {

struct MmaTactic {
  static constexpr int kTileM = 128, kTileN = 128, kDepth = 32;
  static constexpr int kThreads = 128, kBlocksPerSm = 2;
  static constexpr int kBoxBytes = kDepth * kCacheLineBytes;
  static constexpr int kStageBytes = (kTileM + kTileN) / kBoxColumns * kBoxBytes;

  int stages;

  MOIETY_INLINE constexpr int shared_bytes() const { return stages * kStageBytes; }
};

}  // namespace moiety::wgrad
