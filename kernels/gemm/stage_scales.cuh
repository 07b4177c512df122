// The scales of an FP8 product ride through the ring with their stage, in every tensor-core family.
#pragma once

#include "configuration.h"  // generated: kSpec and kTactic
#include "kernels/common/tiles/operand_tile.h"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace moiety::operand_tile {

constexpr bool kHasTokenScales = has_token_scales(kSpec);
constexpr bool kHasStripScales = has_strip_scales(kSpec);

// In shared memory: one for each token, and then one for each strip of weight rows.
class StageScales {
 public:
  // A lane's sums belong to tokens 2t, 2t + 1, 2t + 8 and 2t + 9 of each step. Those are put side by side.
  static MOIETY_DEVICE constexpr int token_at(int place) {
    return place / 16 * 16 + place / 2 % 2 * 8 + place / 4 % 4 * 2 + place % 2;
  }

  explicit MOIETY_DEVICE StageScales(u32 offset)
      : values_(reinterpret_cast<const float*>(shared_memory + offset)) {}

  // Of the strip that holds row `position` of the tile's weights.
  MOIETY_DEVICE float of_strip(int position) const {
    return kHasStripScales ? values_[kTactic.max_tokens + position / kFp8StripRows] : 1;
  }

  // Of tokens lane / 4 and 8 further on, in the step that starts at `first_token`.
  MOIETY_DEVICE float2 of_rows(int first_token) const {
    const float* const own = values_ + first_token + lane_index() / 8 * 4 + lane_index() / 4 % 2;
    return {own[0], own[2]};
  }

  // Of the lane's four tokens in the step that starts at `first_token`.
  MOIETY_DEVICE float4 of_tokens(int first_token) const { return of_places(first_token, lane_index() % 4); }

  // Of the tokens at that step's `quad`th four places.
  MOIETY_DEVICE float4 of_places(int first_token, int quad) const {
    if constexpr (!kHasTokenScales) return {1, 1, 1, 1};
    return reinterpret_cast<const float4*>(values_ + first_token)[quad];
  }

 private:
  const float* values_;
};

// One of `kThreads` threads' share of copying them. TMA could not: rows are gathered, and strides are free.
template <int kThreads>
class ScaleLoader {
 public:
  MOIETY_DEVICE ScaleLoader(const GemmParams& p, const Tile& tile, int thread) : thread_(thread) {
    token_step_ =
        kSpec.x_scales == ScaleSpan::block ? p.x_scales.values.column_stride * i64{sizeof(float)} : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (is_token(i)) {
        const i32 row = tile.first_row + lesser(StageScales::token_at(place(i)), greater(tile.rows - 1, 0));
        const i32 source = tile.rows == 0 ? 0 : p.row_of_x(kSpec, row);
        sources_[i] = p.x_scales.values.address(DType::fp32, source, 0);
      } else {
        const int position = (place(i) - kTactic.max_tokens) * kFp8StripRows;
        const i32 row = lesser(weight_row(kSpec, p.columns, tile.first_column, position), p.n - 1);
        const Grid& grid = p.w_scales.scales;
        sources_[i] = static_cast<const char*>(grid.data) + grid.start_of(tile.group, row) * kStripScaleBytes;
      }
    }
  }

  // Starts the next stage's copies to the shared address `to`. With `past_k` it reads nothing.
  MOIETY_DEVICE void start(u32 to, bool past_k = false) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const bool wanted = !past_k && place(i) < kEnd;
      if (!kWidens || is_token(i)) {
        ptx::copy_word(to + place(i) * sizeof(float), sources_[i], wanted);
      } else if (wanted) {
        ptx::store_word(to + place(i) * sizeof(float), load_scale(kSpec.form.narrow_scales, sources_[i], 0));
      }
      ptx::advance(sources_[i], is_token(i) ? token_step_ : kStripScaleBytes);
    }
  }

  // This thread's arrival, once its scales and its other copies are in the stage.
  static MOIETY_DEVICE void arrive(ptx::Barrier full) {
    if constexpr (kWidens) {
      ptx::hold_for_copies(full);
      full.arrive();  // which releases the stores
    } else {
      ptx::arrive_after_copies(full);
    }
  }

 private:
  // cp.async moves no less than a word, so narrower scales of the weights go through a register.
  static constexpr bool kWidens = kSpec.form.narrow_scales != DType::none;
  static constexpr int kStripScaleBytes =
      kWidens ? bytes_of(kSpec.form.narrow_scales) : bytes_of(DType::fp32);
  static constexpr int kFirst = kHasTokenScales ? 0 : kTactic.max_tokens;
  static constexpr int kEnd =
      kTactic.max_tokens + (kHasStripScales ? kTactic.weight_rows() / kFp8StripRows : 0);
  static constexpr int kCopies = ceil_div(kEnd - kFirst, kThreads);

  MOIETY_DEVICE int place(int copy) const { return kFirst + copy * kThreads + thread_; }
  MOIETY_DEVICE bool is_token(int copy) const {
    if (!kHasTokenScales || !kHasStripScales) return kHasTokenScales;
    return (copy + 1) * kThreads <= kTactic.max_tokens || place(copy) < kTactic.max_tokens;
  }

  int thread_;
  i64 token_step_;
  const char* sources_[greater(kCopies, 1)];
};

// The weight row at a position in the tile, or the last one if that lies past it.
MOIETY_DEVICE i32 present_row(const GemmParams& p, const Tile& tile, int position) {
  return lesser(weight_row(kSpec, p.columns, tile.first_column, position), p.n - 1);
}

// What multiplies the finished sums of row `position` of a tile's weights.
MOIETY_DEVICE float sum_factor(const GemmParams& p, const Tile& tile, int position) {
  return moiety::sum_factor(kSpec, p, tile.group, present_row(p, tile, position));
}

}  // namespace moiety::operand_tile
