// The simt wgrad's tile and shared memory. The kernel and the planner both read them here.
#pragma once

#include "kernels/wgrad/plan.h"

namespace moiety::wgrad {

struct SimtTactic {
  static constexpr int kTileM = 64, kTileN = 64, kDepth = 16;
  static constexpr int kThreads = 256, kBlocksPerSm = 2;
  static constexpr int kPitch = kTileM + 4;

  static MOIETY_INLINE constexpr int shared_bytes() {
    return 2 * kDepth * kPitch * static_cast<int>(sizeof(float));
  }
};

}  // namespace moiety::wgrad
