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

// For operands that are in bands. A stage is a square of a, one of b, and their scales.
struct MmaBandsTactic {
  static constexpr int kTileM = kFp8Block, kTileN = kFp8Block, kDepth = kBandRows;
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  static constexpr int kStageBytes = (kTileM + kTileN) * kDepth + round_up(kBandScaleBytes, kCacheLineBytes);

  int stages;

  MOIETY_INLINE constexpr int shared_bytes() const { return stages * kStageBytes; }
};

}  // namespace moiety::wgrad
