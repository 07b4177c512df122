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
    for (int i = 0; i < kTokens && (kScalesSums || kByWarps); ++i) sums[i % kBlocks][i / kBlocks] = 0;
  }

  MOIETY_DEVICE void add(const Stage& stage, Place place) {
    PackedRows<Row> rows[] = {rows_of(stage, 0), rows_of(stage, 1)};
    if constexpr (kByWarps) {
      multiply_by_warp(rows, stage);
    } else {
      multiply_by_warpgroup(rows, stage, place);
    }
    // A load that no wgmma has waited for may still be in flight, and TMA writes there next.
    if constexpr (kByWarps || kScalesSums) ptx::fence_async_proxy();
    stage.release();
    if constexpr (kScalesSums) add_partial(rows);
  }

 private:
  static constexpr bool kByWarps = kTokens == kWarpTileTokens;
  static constexpr bool kScalesSums = kTactic.scales_sums;
  using Row = PackedRow<kSpec.input, kSpec.codes, kSpec.form, kScalesSums>;
  static constexpr int kFragments = packed::kDepth / 16;
  // Two consumers of one block cover each other's waits, if they decode quickly.
  static constexpr bool kTakesWholeStages =
      kTactic.consumers == 2 && kTactic.max_tokens <= 64 && packed::folds_scales(kSpec.input, kSpec.unit());
  // The widest tactic has no room for two even in its narrow loops: ptxas would spill, or serialize every
  // wgmma.
  static constexpr int kFittingSteps = kTactic.max_tokens > 128 || (kScalesSums && kTokens > 32) ? 1 : 2;
  static constexpr int kBatch =
      (kTakesWholeStages ? kFragments : kFittingSteps) * kBlocks;  // of instructions

  static MOIETY_DEVICE constexpr u32 sheet_of(int k) { return k / kDepth * kTactic.max_tokens * kRowBytes; }

  MOIETY_DEVICE float* target(int block) { return kScalesSums ? partial_[block] : sums_[block]; }

  MOIETY_DEVICE void multiply_by_warpgroup(PackedRows<Row> (&rows)[kBlocks], const Stage& stage,
                                           Place place) {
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
        ptx::Wgmma<kTokens>::template run<kSpec.input>(
            target(i % kBlocks), weights[i].matrices,
            tokens_of(stage) + (sheet_of(k) + k % kDepth * kElementBytes),
            k > 0 || !(kScalesSums || place.first));
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
  }

  MOIETY_DEVICE void multiply_by_warp(PackedRows<Row> (&rows)[kBlocks], const Stage& stage) {
    const u32 lane = lane_index();
#pragma unroll
    for (int i = 0; i < kTokens && kScalesSums; ++i) partial_[i % kBlocks][i / kBlocks] = 0;
#pragma unroll
    for (int first = 0; first < kFragments; first += 2) {
      const ptx::Fragment tokens = ptx::load_fragment<false>(
          stage.tokens() + sheet_of(16 * first) + swizzled(lane % 8, 2 * first % kRowVectors + lane / 8));
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        ptx::mma<kSpec.input>(reinterpret_cast<float(&)[4]>(*target(i % kBlocks)),
                              rows[i % kBlocks].next(first + i / kBlocks), tokens.matrices + i / kBlocks * 2);
      }
    }
  }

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
