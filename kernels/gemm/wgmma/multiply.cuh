// The main loop of the wgmma kernel, run by each consumer warpgroup.
#pragma once

#include "kernels/device/either.cuh"
#include "kernels/gemm/wgmma/flipped.cuh"
#include "kernels/gemm/wgmma/transposed.cuh"

namespace moiety::wgmma {

template <int kTokens>
using Products = Either<kSpec.form.is_packed(), DecodedProducts<kTokens>,
                        Either<kTactic.flipped, FlippedProducts<kTokens>,
                               Either<promotes(kSpec), PromotedProducts<kTokens>, DirectProducts<kTokens>>>>;

template <int kTokens>
MOIETY_DEVICE void multiply_tile(Sums& sums, Stage& stage, int consumer, const GemmParams& p, float divisor) {
  Either<kSpec.transposed, TransposedProducts<kTokens>, Products<kTokens>> products(sums, consumer, divisor);
  const OwnK own = OwnK::of(p);
  i32 k = own.first;
#pragma unroll 1
  do {
    stage.wait_until_full();
    if constexpr (kSpec.gather) ptx::fence_async_proxy();  // cp.async's writes are ordinary ones
    products.add(stage, {.first = k == own.first, .last = k + kStageDepth >= own.end});
    k += kStageDepth;
    stage.advance();
  } while (k < own.end);
}

// wgmma's width is part of the instruction, so there is a loop for each; a binary search finds the narrowest.
template <int kFewest = kTactic.token_step(), int kMost = kTactic.max_tokens>
MOIETY_DEVICE void multiply_narrowest(Sums& sums, Stage& stage, int consumer, const GemmParams& p,
                                      float divisor, int tokens) {
  if constexpr (kFewest == kMost) {
    multiply_tile<kMost>(sums, stage, consumer, p, divisor);
  } else {
    constexpr int kMiddle = (kFewest + kMost) / 2 / kTactic.token_step() * kTactic.token_step();
    if (tokens <= kMiddle) {
      multiply_narrowest<kFewest, kMiddle>(sums, stage, consumer, p, divisor, tokens);
    } else {
      multiply_narrowest<kMiddle + kTactic.token_step(), kMost>(sums, stage, consumer, p, divisor, tokens);
    }
  }
}

MOIETY_DEVICE void apply_factors(Sums& sums, const GemmParams& p, const Tile& tile) {
  const int thread = ptx::fresh_thread_index() % kWarpgroupThreads;
  const int own_row = thread / kWarpSize * kWarpStride + thread % kWarpSize / 4;
#pragma unroll
  for (int row = 0; row < 2 * kBlocks; ++row) {
    const float factor = sum_factor(p, tile, row / 2 * kBlockStride + row % 2 * 8 + own_row);
#pragma unroll
    for (int i = 0; i < kTactic.max_tokens / 4; ++i) sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] *= factor;
  }
}

// `tile` is the consumer's own part.
MOIETY_DEVICE void multiply(Sums& sums, Stage& stage, int consumer, const GemmParams& p, const Tile& tile) {
  const float divisor = p.w_scales.bounds.unit_for(kSpec.input, kSpec.unit(), tile.group);
  // A consumer past the last column keeps the ring turning with the narrowest instruction.
  multiply_narrowest(sums, stage, consumer, p, divisor, tile.first_column < p.columns ? tile.rows : 0);
#pragma unroll
  for (int i = 0; i < kTactic.max_tokens; ++i) ptx::pin(sums[i % kBlocks][i / kBlocks]);
  if (!has_sum_factors(kSpec, p, tile.group)) return;
  if constexpr (kTactic.flipped) {
    apply_flipped_factors(sums, p, tile);
  } else {
    apply_factors(sums, p, tile);
  }
}

}  // namespace moiety::wgmma
