// The simt family's tactics and shared memory. The kernel and the planner both read them here.
#pragma once

#include "kernels/common/steps/epilogue.h"
#include "kernels/common/tiles/tiling.h"

namespace moiety::simt {

constexpr int kSide = 16;  // the threads of a block form a square
constexpr int kThreads = kSide * kSide;
constexpr int kDepth = kSide;  // of K in one stage
constexpr int kStages = 2;
// Two blocks of weight rows. When gated they are a gate block and its up block.
constexpr int kBlockRows = 64;
constexpr int kWeightRows = 2 * kBlockRows;
constexpr int kPadding = 4;  // floats after each k, against bank conflicts; it keeps 16-byte alignment

struct Tactic {
  int max_tokens;  // a multiple of kSide
  int blocks_per_sm;
};

MOIETY_INLINE constexpr TileShape tile_shape(const GemmSpec& spec, const Tactic& tactic) {
  constexpr int kBand = 16;
  return {tactic.max_tokens, is_gated(spec.activation) ? kBlockRows : kWeightRows, kBand};
}

MOIETY_INLINE constexpr int shared_bytes(const Tactic& tactic) {
  return kStages * kDepth * (kWeightRows + tactic.max_tokens + 2 * kPadding) *
         static_cast<int>(sizeof(float));
}

}  // namespace moiety::simt
