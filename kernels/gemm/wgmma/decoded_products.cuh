// What a consumer does with a stage of packed weights and 16-bit x. It decodes them into wgmma's register
// operand, one batch while the one before it is multiplied. The blocks alternate, so that no instruction
// waits for the sums of the last.
#pragma once

#include "kernels/device/decode.cuh"
#include "kernels/gemm/wgmma/products.cuh"

namespace moiety::wgmma {

// The offset of the first of a warp's two units in one block of a stage.
MOIETY_DEVICE int unit_of_warp(const Stage& stage, int consumer, int block) {
  return static_cast<int>(stage.offset()) + weight_offset(kSpec, consumer * kPanelRows + row_of_warp()) +
         weight_offset(kSpec, block * kBlockRows);
}

template <int kCount>
MOIETY_DEVICE void pin(ptx::Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) ptx::pin(fragments[i / 4].matrices[i % 4]);
}

template <int kTokens>
class DecodedProducts {
 public:
  MOIETY_DEVICE DecodedProducts(Sums& sums, int consumer, float divisor)
      : sums_(sums), consumer_(consumer), divisor_(divisor) {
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
      pin(weights);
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
    const int unit = unit_of_warp(stage, consumer_, block);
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
  int consumer_;
  float divisor_;  // see PackedRow
  float partial_[kBlocks][kScalesSums ? kTokens / 2 : 1] = {};
};

}  // namespace moiety::wgmma
