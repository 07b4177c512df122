// What a consumer does with a stage of 4-bit weights and FP8 x. It decodes them to FP8, as DecodedProducts
// does to 16 bits. A warp's own instructions then take longer than its products, so they must be few.
#pragma once

#include "kernels/device/decode_fp8.cuh"
#include "kernels/gemm/wgmma/decoded_products.cuh"

namespace moiety::wgmma {

constexpr int kFp8Steps = packed::kDepth / fp8::kWordColumns;

template <int kTokens>
MOIETY_DEVICE void start_fp8_step(float* sums, const ptx::Fragment& weights, const Stage& stage, int step,
                                  bool add) {
  ptx::Wgmma<kTokens>::template run<kSpec.input>(sums, weights.matrices,
                                                 tokens_of(stage) + step * fp8::kWordColumns, add);
}

// A lane's weights in both blocks.
class Fp8Weights {
 public:
  explicit MOIETY_DEVICE Fp8Weights(int consumer) : consumer_(consumer) {}

  // Returns whether the warp must `refit` both blocks before it multiplies.
  MOIETY_DEVICE bool take(const Stage& stage) {
    bool refits = false;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block)
      refits |= rows_[block].take(unit_of_warp(stage, consumer_, block));
    return kSpec.codes == DType::e2m1x2 ? __any_sync(kAllLanes, refits) : refits;
  }

  MOIETY_DEVICE float2 refit(int block) { return rows_[block].refit(); }
  MOIETY_DEVICE float2 factors(int block) const { return rows_[block].factors(); }

  MOIETY_DEVICE ptx::Fragment operand(int block, int step) const { return rows_[block][step]; }

 private:
  int consumer_;
  fp8::PackedRows<kSpec.codes, kSpec.form, kShared.tables> rows_[kBlocks];
};

// Of the two for a lane's upper row and its lower one, that of its `i`th sum.
MOIETY_DEVICE float of_sum(float2 rows, int i) { return i % 4 < 2 ? rows.x : rows.y; }

// For an x with scales in blocks, which leave no choice but to sum each stage by itself; see
// PromotedProducts.
template <int kTokens>
class PromotedFp8Products {
 public:
  MOIETY_DEVICE PromotedFp8Products(Sums& sums, int consumer, float /*divisor*/)
      : sums_(sums), weights_(consumer) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) sums[i % kBlocks][i / kBlocks] = 0;
  }

  MOIETY_DEVICE void add(const Stage& stage, Place /*place*/) {
    if (weights_.take(stage)) weights_.refit(0), weights_.refit(1);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int step = 0; step < kFp8Steps; ++step) {
        if (step > 1) ptx::wgmma_wait<1>();
        ptx::Fragment weights[] = {weights_.operand(block, step)};
        pin(weights);
        ptx::wgmma_fence();
        start_fp8_step<kTokens>(partial_, weights[0], stage, step, step > 0);
        ptx::wgmma_commit();
      }
      ptx::wgmma_wait<0>();
#pragma unroll
      for (float& sum : partial_) ptx::pin(sum);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const float4 tokens = block_scales(StageScales(stage.scales()), i / 8);
        sums_[block][i] += partial_[i] * (scale_of_sum(tokens, i % 8) * of_sum(weights_.factors(block), i));
      }
    }
    stage.release();
  }

 private:
  Sums& sums_;
  Fp8Weights weights_;
  float partial_[kTokens / 2] = {};
};

// For an x with a scale for each row. The sums stay in the tensor cores along a chain of stages, as multiples
// of their rows' factors, and are rescaled where those change. With no partial sums, a tile can be wide
// enough to hide the decoding.
//
// The tensor cores add with about 14 bits, so a sum of positive terms comes out too small: by 2% for 2,048 of
// them, and by 22% for 14,336. Hence a chain ends after kChainDepth, and its total is carried to the next in
// shared memory, as bfloat16.
class Chain {
 public:
  MOIETY_DEVICE Chain(Sums& sums, int consumer) : sums_(sums), consumer_(consumer), weights_(consumer) {}

  // The last stage is left to `carry` or to `finish`, which needs its scales of x.
  template <int kTokens>
  MOIETY_DEVICE void add(const Stage& stage, Place place) {
    if (weights_.take(stage)) refit<kTokens>(place);
#pragma unroll
    for (int step = 0; step < kFp8Steps; ++step) {
      if (step > 1) ptx::wgmma_wait<1>();  // frees the registers of the step before the last
      ptx::Fragment weights[] = {weights_.operand(0, step), weights_.operand(1, step)};
      pin(weights);
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        start_fp8_step<kTokens>(sums_[block], weights[block], stage, step, step > 0 || !place.first);
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kTokens; ++i) ptx::pin(sums_[i % kBlocks][i / kBlocks]);
    if (!place.last) stage.release();
  }

  // For a chain that is not a tile's last. One that `continues` has had another before it.
  MOIETY_DEVICE void carry(const Stage& last, int tokens, bool continues) const {
    last.release();
    for_each_run(tokens, continues, [&](int block, int step, const float(&totals)[8]) {
      const auto pair = [&](int i) { return pack(DType::bf16, totals[2 * i], totals[2 * i + 1]); };
      carried(block, step) = {pair(0), pair(1), pair(2), pair(3)};
    });
  }

  MOIETY_DEVICE void finish(const Stage& last, int tokens, bool continues) const {
    for_each_run(tokens, continues, [&](int block, int step, const float(&totals)[8]) {
      const float4 scales = StageScales(last.scales()).of_tokens(step * kTokenStep);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums_[block][8 * step + i] = totals[i] * scale_of_sum(scales, i);
    });
    last.release();
  }

 private:
  // The first stage has no sums to rescale. But integers refit in every stage, and are better off with no
  // branch.
  template <int kTokens>
  MOIETY_DEVICE void refit(Place place) {
    const float2 ratios[] = {weights_.refit(0), weights_.refit(1)};
    if (kSpec.codes == DType::e2m1x2 && place.first) return;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      float& sum = sums_[i % kBlocks][i / kBlocks];
      sum *= of_sum(ratios[i % kBlocks], i / kBlocks);
      ptx::pin(sum);
    }
  }

  // Only the thread itself reads it.
  MOIETY_DEVICE uint4& carried(int block, int step) const {
    constexpr int kRuns = kBlocks * kTactic.max_tokens / kTokenStep;
    auto* const own = reinterpret_cast<uint4*>(shared_memory + kShared.carried) +
                      consumer_ * kRuns * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads;
    return own[(step * kBlocks + block) * kWarpgroupThreads];
  }

  // Visits the totals so far, for each block and each step of the tile's `tokens`.
  template <class Visit>
  MOIETY_DEVICE void for_each_run(int tokens, bool continues, const Visit& visit) const {
    const float2 factors[] = {weights_.factors(0), weights_.factors(1)};
#pragma unroll
    for (int step = 0; step < kTactic.max_tokens / kTokenStep; ++step) {
      if (step % 2 == 0 && step > 0 && step * kTokenStep >= tokens) return;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint4 pairs = kTactic.carries && continues ? carried(block, step) : uint4{};
        const u32 words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
        float totals[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float before = float_of(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000);
          totals[i] = __fmaf_rn(sums_[block][8 * step + i], of_sum(factors[block], i), before);
        }
        visit(block, step, totals);
      }
    }
  }

  Sums& sums_;
  int consumer_;
  Fp8Weights weights_;
};

template <int kTokens>
class ChainedProducts {
 public:
  explicit MOIETY_DEVICE ChainedProducts(Chain& chain) : chain_(chain) {}

  MOIETY_DEVICE void add(const Stage& stage, Place place) { chain_.add<kTokens>(stage, place); }

 private:
  Chain& chain_;
};

}  // namespace moiety::wgmma
