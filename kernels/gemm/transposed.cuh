// Quantized weights in a backward pass, whose sums run down their columns. A stage has 128 of their rows by
// 128 columns for each panel, as they are stored: in 16 units, or in rows of FP8 codes.
//
// A warp takes 32 adjacent columns of a panel, which a lane finds in one word of a 4-bit unit. It decodes 8
// rows at a time as the forward pass would, and then turns each 8x8 matrix of them into the MMA's operand.
#pragma once

#include "kernels/device/decode.cuh"
#include "kernels/gemm/stage_scales.cuh"
#include "kernels/ptx/cache.cuh"

namespace moiety::operand_tile {

// Scales that are not packed with the codes vary along K here, so the finished sums cannot take them. They
// ride through the ring as floats instead: one for each row, or with blocks for each strip of each panel.
constexpr int kStageFactors = kSpec.transposed ? stage_factors(kSpec, kTactic.weight_rows()) : 0;
constexpr int kFactorRows = kSpec.form.arrangement == Arrangement::fp8_blocks ? kFp8StripRows : 1;
constexpr int kPanelFactors = packed::kDepth / kFactorRows;

// One of `kThreads` threads' share of working them out. It is used like a ScaleLoader.
template <int kThreads>
class FactorLoader {
 public:
  MOIETY_DEVICE FactorLoader(const GemmParams& p, const Tile& tile, int thread)
      : p_(&p), expert_(tile.group), first_column_(tile.first_column), thread_(thread) {
    constexpr int kSectorRows = 8 * kFactorRows;
    const Grid& grid = p.w_scales.scales;
    if (kStageFactors == 0 || !grid.present()) return;
#pragma unroll 1
    for (i32 row = thread * kSectorRows; row < p.k; row += kThreads * kSectorRows)
      ptx::prefetch_line(static_cast<const char*>(grid.data) +
                         grid.start_of(expert_, row) * bytes_of(grid.type));
  }

  MOIETY_DEVICE void start(u32 to, bool past_k = false) {
#pragma unroll 1
    for (int place = thread_; place < kStageFactors && !past_k; place += kThreads) {
      const i32 row = first_row_ + place % kPanelFactors * kFactorRows;
      ptx::store_word(to + place * sizeof(float), row < p_->k ? factor(row, place / kPanelFactors) : 0);
    }
    first_row_ += packed::kDepth;
  }

  static MOIETY_DEVICE void arrive(ptx::Barrier full) {
    ptx::hold_for_copies(full);
    full.arrive();  // which releases the stores
  }

 private:
  MOIETY_DEVICE float factor(i32 row, int panel) const {
    const WeightScales& all = p_->w_scales;
    if (kFactorRows > 1) {
      return RowScales(all, expert_, row)
          .of_block(lesser(first_column_ + panel * kPanelRows, p_->n - 1) / kFp8Block);
    }
    return RowFactor::of(all, kSpec.form, expert_, row) *
           all.bounds.unit_for(kSpec.input, kSpec.unit(), expert_);
  }

  const GemmParams* p_;
  i32 expert_, first_column_, first_row_ = 0;
  int thread_;
};

// Whichever of the two brings a stage's scales.
template <int kThreads>
using AnyScaleLoader = Either<(kStageFactors > 0), FactorLoader<kThreads>, ScaleLoader<kThreads>>;

// A warp's weights for one instruction's depth of K.
class TransposedStep {
 public:
  static constexpr int kDepth = 2 * packed::kRows;

  // `weights` and `factors` are a stage's offsets in shared memory, and `offset_of` finds a row among its
  // weights. The warp's columns start at `position` in the tile. PackedRow explains the divisor.
  template <class OffsetOf>
  MOIETY_DEVICE TransposedStep(u32 weights, u32 factors, const OffsetOf& offset_of, int position, int k,
                               float divisor) {
    const int panel = position / kPanelRows, quarter = position % kPanelRows / kWarpColumns;
    const u32 row = lane_index() / packed::kRowLanes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first_row = k + half * packed::kRows;
      const u32 strip = weights + panel * offset_of(kPanelRows) + offset_of(first_row);
      u32(&pairs)[4] = strips_[half].matrices;
      if constexpr (kSpec.form.is_packed()) {
        strips_[half] = PackedRow<kSpec.input, kSpec.codes, kSpec.form>(strip, row, divisor).quarter(quarter);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = fp8_pair(strip + swizzled(row, 2 * quarter + i / 2), i % 2);
      }
      const int place = kFactorRows > 1 ? panel * kPanelFactors + k / kFactorRows : first_row + row;
      const float factor =
          kStageFactors > 0 ? reinterpret_cast<const float*>(shared_memory + factors)[place] : 1;
#pragma unroll
      for (int i = 0; i < 4 && (kStageFactors > 0 || kDecoded != kSpec.input); ++i)
        pairs[i] = scaled(pairs[i], factor);
    }
  }

  // Of the `block`th 16 of the warp's columns.
  MOIETY_DEVICE ptx::Fragment operand(int block) const {
    ptx::Fragment turned;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      turned.matrices[i] = ptx::transpose(strips_[i / 2].matrices[2 * block + i % 2]);
    return turned;
  }

 private:
  static constexpr int kWarpColumns = warp_stride(kSpec);
  static constexpr DType kDecoded = kSpec.form.is_packed() ? DType{kSpec.input} : DType::fp16;

  // The lane's pair from one half of a vector of codes. Unlike PairDecoder's, its NaNs stay NaNs.
  static MOIETY_DEVICE u32 fp8_pair(u32 vector, int half) {
    const auto* const pairs = reinterpret_cast<const u16*>(shared_memory + vector);
    const u16 codes = pairs[half * packed::kRowLanes + lane_index() % packed::kRowLanes];
    if constexpr (kSpec.form.is_fp8() && kSpec.codes == DType::e4m3) return ptx::e4m3_to_fp16(codes);
    return ptx::permute_bytes(codes, 0x1404);
  }

  static MOIETY_DEVICE u32 scaled(u32 pair, float factor) {
    const auto widened = [](u16 bits) {
      return kDecoded == DType::bf16 ? bf16_to_float(bits) : fp16_to_float(bits);
    };
    return pack(kSpec.input, widened(pair) * factor, widened(pair >> 16) * factor);
  }

  ptx::Fragment strips_[2];  // of 8 rows each, as 8x8 matrices side by side
};

}  // namespace moiety::operand_tile
