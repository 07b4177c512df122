// What a consumer does with one stage, for each kind of weights. `add` takes a stage in, and releases
// it as soon as it can; meanwhile the other warpgroup has the tensor cores. Keeping a second batch in flight
// instead would hold every stage longer, and starve the loads.
#pragma once

#include "kernels/device/decode.cuh"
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

  static MOIETY_DEVICE float4 block_scales(StageScales scales, int step) {
    return kSpec.x_scales == ScaleSpan::block ? scales.of_tokens(step * kTokenStep) : float4{1, 1, 1, 1};
  }

  Sums& sums_;
  int consumer_;
  float partial_[kTokens / 2] = {};
};

// Packed weights are decoded into wgmma's register operand. One batch is decoded while the one before
// it is multiplied, and the blocks alternate, so that no instruction waits for the sums of the last.
template <int kTokens>
class DecodedProducts {
 public:
  MOIETY_DEVICE DecodedProducts(Sums& sums, int consumer, float divisor)
      : sums_(sums),
        divisor_(divisor),
        first_unit_(weight_offset(kSpec, consumer * kPanelRows + row_of_warp())) {
#pragma unroll
    for (int i = 0; i < kTokens && kScalesSums; ++i) sums[i % kBlocks][i / kBlocks] = 0;
  }

  MOIETY_DEVICE void add(const Stage& stage, Place place) {
    PackedRows<Row> rows[] = {rows_of(stage, 0), rows_of(stage, 1)};
#pragma unroll
    for (int index = 0; index < kFragments; index += kBatch / kBlocks) {
      if (index >= 2 * kBatch / kBlocks)
        ptx::wgmma_wait<1>();  // frees the registers of the batch before the last
      ptx::Fragment weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) weights[i] = rows[i % kBlocks].next(index + i / kBlocks);
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) ptx::pin(weights[i / 4].matrices[i % 4]);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int k = 16 * (index + i / kBlocks);
        const auto tokens =
            tokens_of(stage) + (k / kDepth * kTactic.max_tokens * kRowBytes + k % kDepth * kElementBytes);
        ptx::Wgmma<kTokens>::template run<kSpec.input>(
            kScalesSums ? partial_[i % kBlocks] : sums_[i % kBlocks], weights[i].matrices, tokens,
            k > 0 || !(kScalesSums || place.first));
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    stage.release();
    if constexpr (kScalesSums) add_partial(rows);
  }

 private:
  static constexpr bool kScalesSums = kTactic.scales_sums;
  using Row = PackedRow<kSpec.input, kSpec.codes, kSpec.form, kScalesSums>;
  static constexpr int kFragments = packed::kDepth / 16;
  static constexpr int kBatch = (kTokens > (kScalesSums ? 32 : 128) ? 1 : 2) * kBlocks;  // of instructions

  MOIETY_DEVICE PackedRows<Row> rows_of(const Stage& stage, int block) const {
    const u32 unit = stage.offset() + first_unit_ + weight_offset(kSpec, block * kBlockRows);
    const u32 row = lane_index() / packed::kRowLanes;
    return {{unit, row, divisor_}, {unit + kSpec.unit().bytes(), row, divisor_}};
  }

  MOIETY_DEVICE void add_partial(const PackedRows<Row> (&rows)[kBlocks]) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int block = i % kBlocks, index = i / kBlocks;
      ptx::pin(partial_[block][index]);
      sums_[block][index] += partial_[block][index] * rows[block].scale_of_sum(index);
    }
  }

  Sums& sums_;
  float divisor_;  // see PackedRow
  u32 first_unit_;
  float partial_[kBlocks][kScalesSums ? kTokens / 2 : 1] = {};
};

}  // namespace moiety::wgmma
