// The main loop of the wgmma kernel, run by each consumer warpgroup.
#pragma once

#include "kernels/device/either.cuh"
#include "kernels/gemm/wgmma/flipped.cuh"
#include "kernels/gemm/wgmma/fp8_decoded_products.cuh"
#include "kernels/gemm/wgmma/transposed.cuh"

namespace moiety::wgmma {

template <int kTokens>
using PlainProducts = Either<kTactic.flipped, FlippedProducts<kTokens>,
                             Either<promotes(kSpec), PromotedProducts<kTokens>, DirectProducts<kTokens>>>;

template <int kTokens>
using PackedProducts = Either<adds_in_chains(kSpec), ChainedProducts<kTokens>,
                              Either<kSpec.x_zipped, PromotedFp8Products<kTokens>, DecodedProducts<kTokens>>>;

template <int kTokens>
using Products = Either<kSpec.transposed, TransposedProducts<kTokens>,
                        Either<kSpec.form.is_packed(), PackedProducts<kTokens>, PlainProducts<kTokens>>>;

// `state` is what the Products are made from.
template <int kTokens, class... State>
MOIETY_DEVICE void multiply_stages(Stage& stage, OwnK own, State&... state) {
  Products<kTokens> products(state...);
  i32 k = own.first;
#pragma unroll 1
  do {
    stage.wait_until_full();
    // cp.async's writes are ordinary ones, and wgmma's reads are not.
    if constexpr (kSpec.gather && kTokens > kWarpTileTokens) ptx::fence_async_proxy();
    products.add(stage, {.first = k == own.first, .last = k + kStageDepth >= own.end});
    k += kStageDepth;
    stage.advance();
  } while (k < own.end);
}

// wgmma's width is part of the instruction, so there is a loop for each; a binary search finds the narrowest.
template <int kFewest = kTactic.token_step(), int kMost = kTactic.max_tokens, class... State>
MOIETY_DEVICE void multiply_narrowest(int tokens, Stage& stage, OwnK own, State&... state) {
  if constexpr (kFewest == kMost) {
    if constexpr (kMost == kTokenStep && multiplies_by_warps(kSpec, kTactic)) {
      if (tokens <= kWarpTileTokens) return multiply_stages<kWarpTileTokens>(stage, own, state...);
    }
    multiply_stages<kMost>(stage, own, state...);
  } else {
    constexpr int kMiddle = (kFewest + kMost) / 2 / kTactic.token_step() * kTactic.token_step();
    if (tokens <= kMiddle) {
      multiply_narrowest<kFewest, kMiddle>(tokens, stage, own, state...);
    } else {
      multiply_narrowest<kMiddle + kTactic.token_step(), kMost>(tokens, stage, own, state...);
    }
  }
}

// Weights that are decoded to FP8 may take several chains; see Chain.
template <bool kInChains = adds_in_chains(kSpec)>
MOIETY_DEVICE void multiply_along_k(Sums& sums, Stage& stage, int consumer, const GemmParams& p,
                                    float divisor, int tokens) {
  if constexpr (kInChains) {
#pragma unroll 1
    for (i32 first = 0;; first += kChainDepth) {
      const bool is_last = !kTactic.carries || first + kChainDepth >= p.k;
      Chain chain(sums, consumer);
      multiply_narrowest(tokens, stage, {first, is_last ? p.k : first + kChainDepth}, chain);
      if (is_last) return chain.finish(stage.previous(), tokens, first > 0);
      chain.carry(stage.previous(), tokens, first > 0);
    }
  } else {
    multiply_narrowest(tokens, stage, OwnK::of(p), sums, consumer, divisor);
  }
}

// A warp has 32 weight rows, and each lane works out the factor of one.
MOIETY_DEVICE void apply_factors(Sums& sums, const GemmParams& p, const Tile& tile) {
  const int thread = ptx::fresh_thread_index() % kWarpgroupThreads, lane = thread % kWarpSize;
  const float own =
      sum_factor(p, tile, thread / kWarpSize * kWarpStride + lane / 16 * kBlockStride + lane % 16);
#pragma unroll
  for (int row = 0; row < 2 * kBlocks; ++row) {
    const float factor = ptx::shuffle_sum(own, row * 8 + lane / 4);
#pragma unroll
    for (int i = 0; i < kTactic.max_tokens / 4; ++i) {
      float& sum = sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
      sum = __fmul_rn(sum, factor);  // not fused with a bias, which the small-batch kernel adds later
    }
  }
}

// `tile` is the consumer's own part.
MOIETY_DEVICE void multiply(Sums& sums, Stage& stage, int consumer, const GemmParams& p, const Tile& tile) {
  const float divisor = p.w_scales.bounds.unit_for(kSpec.input, kSpec.unit(), tile.group);
  // A consumer past the last column keeps the ring turning with the narrowest instruction.
  multiply_along_k(sums, stage, consumer, p, divisor, tile.first_column < p.columns ? tile.rows : 0);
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
