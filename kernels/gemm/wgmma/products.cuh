// What a consumer does with one stage of plain weights. `add` takes a stage in, and releases
// it as soon as it can; meanwhile the other warpgroup has the tensor cores. Keeping a second batch in flight
// instead would hold every stage longer, and starve the loads.
#pragma once

#include "kernels/gemm/stage_scales.cuh"
#include "kernels/gemm/wgmma/pipeline.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace moiety::wgmma {

// A thread's part of [block][64 weight rows][tokens]; see ptx::Wgmma. A narrow tile uses the front of it, so
// that all widths share their registers and one epilogue.
using Sums = float[kBlocks][kTactic.max_tokens / 2];

// The first of a warp's 16 rows in each block.
MOIETY_DEVICE int row_of_warp() { return static_cast<int>(threadIdx.x) % kWarpgroupThreads / kWarpSize * 16; }

MOIETY_DEVICE ptx::MatrixDescriptor tokens_of(const Stage& stage) {
  return ptx::MatrixDescriptor::of(shared_at(kShared.weight_bytes), kRowBytes) + stage.offset();
}

// Starts `sums` (+)= one block of weights in shared memory times the tokens.
template <int kTokens>
MOIETY_DEVICE void start_block(float* sums, const Stage& stage, int consumer, int block, bool add) {
  // In an M-major box a row of shared memory holds one k of each of the box's weight rows.
  constexpr bool kMMajor = kSpec.w_storage == Storage::column_major;
  constexpr u32 kBoxBytes = weight_box_rows(kSpec) * kRowBytes;
  constexpr u32 kWeightRowBytes = kMMajor ? kBoxBytes / kDepth : kRowBytes;
  const auto weights =
      ptx::MatrixDescriptor::of(shared_at(consumer * kBlocks * kBlockBytes), kWeightRowBytes, kBoxBytes) +
      stage.offset() + block * kBlockBytes;
  ptx::Wgmma<kTokens>::template run<kSpec.weights(), kSpec.input, kMMajor ? kWeightRowBytes : kElementBytes>(
      sums, weights, tokens_of(stage), add);
}

// The scale of a thread's `i`th sum in a step of tokens.
MOIETY_DEVICE float scale_of_sum(float4 tokens, int i) {
  return i < 4 ? (i % 2 == 0 ? tokens.x : tokens.y) : (i % 2 == 0 ? tokens.z : tokens.w);
}

// Those that change from stage to stage.
MOIETY_DEVICE float4 block_scales(StageScales scales, int step) {
  return kSpec.x_scales == ScaleSpan::block ? scales.of_tokens(step * kTokenStep) : float4{1, 1, 1, 1};
}

// Where a stage lies along K.
struct Place {
  bool first, last;
};

// Scales of whole rows of x ride with every stage too, but only the last one's are used.
template <int kTokens>
MOIETY_DEVICE void apply_row_scales(Sums& sums, const Stage& stage, Place place) {
  constexpr int kSteps = kSpec.x_scales == ScaleSpan::row ? kTokens / kTokenStep : 0;
  if (!place.last) return;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const float4 scales = StageScales(stage.scales()).of_tokens(step * kTokenStep);
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      float& sum = sums[i / 8][8 * step + i % 8];
      ptx::pin(sum);
      sum *= scale_of_sum(scales, i % 8);
    }
  }
}

// 16-bit weights, and FP8 with fast accumulation: the tensor cores keep the sums.
template <int kTokens>
class DirectProducts {
 public:
  MOIETY_DEVICE DirectProducts(Sums& sums, int consumer, float /*divisor*/)
      : sums_(sums), consumer_(consumer) {}

  MOIETY_DEVICE void add(const Stage& stage, Place place) {
    ptx::wgmma_fence();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      start_block<kTokens>(sums_[block], stage, consumer_, block, !place.first);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    apply_row_scales<kTokens>(sums_, stage, place);
    stage.release();
  }

 private:
  Sums& sums_;
  int consumer_;
};

// FP8. The tensor cores add with about 14 bits, so each 128 of K is summed by itself, and then scaled and
// added in FP32. The two blocks take turns with one set of partial sums: there are no registers for more.
template <int kTokens>
class PromotedProducts {
 public:
  MOIETY_DEVICE PromotedProducts(Sums& sums, int consumer, float /*divisor*/)
      : sums_(sums), consumer_(consumer) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) sums[i % kBlocks][i / kBlocks] = 0;
  }

  MOIETY_DEVICE void add(const Stage& stage, Place place) {
    const StageScales scales(stage.scales());
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ptx::wgmma_fence();
      start_block<kTokens>(partial_, stage, consumer_, block, false);
      ptx::wgmma_commit();
      const float strip = scales.of_strip((consumer_ * kBlocks + block) * kBlockRows + row_of_warp());
      // Scales are read ahead of their sums, the first ones while the tensor cores are still at work.
      float4 ahead[kAhead];
#pragma unroll
      for (int step = 0; step < kAhead; ++step) ahead[step] = block_scales(scales, step);
      ptx::wgmma_wait<0>();
#pragma unroll
      for (float& sum : partial_) ptx::pin(sum);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float4 tokens = step < kAhead ? ahead[step] : block_scales(scales, step);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          sums_[block][8 * step + i] += partial_[8 * step + i] * (scale_of_sum(tokens, i) * strip);
      }
    }
    apply_row_scales<kTokens>(sums_, stage, place);
    stage.release();
  }

 private:
  static constexpr int kSteps = kTokens / kTokenStep;
  static constexpr int kAhead = kSteps < 8 ? kSteps : 2;

  Sums& sums_;
  int consumer_;
  float partial_[kTokens / 2] = {};
};

}  // namespace moiety::wgmma
