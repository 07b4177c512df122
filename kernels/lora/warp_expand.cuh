// An adapter's product, for a warp that multiplies by mma.sync; see gemm/warp_operands.cuh.
#pragma once

#include "kernels/gemm/warp_operands.cuh"
#include "kernels/lora/expand.cuh"
#include "kernels/lora/prefetch.cuh"

namespace moiety::warp_tile {

struct LoraShare {
  static constexpr int kFragments = kRowFragments, kHalves = 2 * kWarpSteps;
  const Share& share;

  MOIETY_DEVICE int position(int fragment) const { return share.position(fragment * kInstructionRows); }
  MOIETY_DEVICE int token(int half) const { return share.token(half / 2) + half % 2 * lora::kHalfRows; }
};

// Called by all the warps that multiply.
MOIETY_DEVICE void prefetch_lora(const lora::Argument& lora, const GemmParams& p, const Tile& tile) {
  lora::prefetch_expansion<kTactic.warps() * kWarpSize, kTactic.max_tokens>(
      lora, p, tile, tile_shape(kSpec, kTactic).columns);
}

MOIETY_DEVICE void add_lora(Sums& sums, const lora::Argument& lora, const GemmParams& p, const Tile& tile,
                            const Share& share) {
  if (!kSpec.lora.present() || share.steps(tile) == 0) return;
  lora::Expansion(lora, p, tile, LoraShare{share}).add_to([&](int half, int fragment) {
    return sums[half / 2][half % 2][fragment];
  });
}

}  // namespace moiety::warp_tile
