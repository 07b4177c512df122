// The wgmma kernel's consumer with its operands flipped: tokens on wgmma's M side, and weights on its N side.
//
// It is for FP8 with a scale for each token and stage. With tokens on the N side a thread needs a quarter of
// all those scales, and reading them takes shared memory two thirds as long as feeding the tensor cores does.
// Here it needs two. The price is that tiles come in steps of 64 tokens.
#pragma once

#include "kernels/gemm/gates_and_ups.cuh"
#include "kernels/gemm/row_cursor.cuh"
#include "kernels/gemm/wgmma/products.cuh"
#include "kernels/ptx/grid.cuh"
#include "kernels/ptx/store.cuh"
#include "kernels/ptx/tma.cuh"

namespace moiety::wgmma {

// Sums are now [block of 64 tokens][the consumer's 128 weight rows].
constexpr int kFlippedSums = kPanelRows / 2;
constexpr int kWarpTokens = 16;

// Like PromotedProducts. Each block of weights must have one scale.
template <int kTokens>
class FlippedProducts {
 public:
  MOIETY_DEVICE FlippedProducts(Sums& sums, int consumer, float /*divisor*/)
      : sums_(sums), consumer_(consumer) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) sums[i / kFlippedSums][i % kFlippedSums] = 0;
  }

  MOIETY_DEVICE void add(const Stage& stage, Place /*place*/) {
    const StageScales scales(stage.scales());
    const auto weights =
        ptx::MatrixDescriptor::of(shared_at(consumer_ * kBlocks * kBlockBytes), kRowBytes) + stage.offset();
    const float halves[] = {scales.of_strip(consumer_ * kPanelRows),
                            scales.of_strip(consumer_ * kPanelRows + kBlockRows)};
#pragma unroll
    for (int block = 0; block < kTokens / kBlockRows; ++block) {
      const float2 tokens = scales.of_rows(block * kBlockRows + row_of_warp());
      ptx::wgmma_fence();
      ptx::Wgmma<kPanelRows>::run<kSpec.input, kSpec.codes, kElementBytes>(
          partial_, tokens_of(stage) + block * kBlockBytes, weights, false);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      if (block + 1 == kTokens / kBlockRows) stage.release();
#pragma unroll
      for (int i = 0; i < kFlippedSums; ++i) {
        ptx::pin(partial_[i]);
        sums_[block][i] +=
            partial_[i] * ((i / 2 % 2 == 0 ? tokens.x : tokens.y) * halves[i / (kFlippedSums / 2)]);
      }
    }
  }

 private:
  Sums& sums_;
  int consumer_;
  float partial_[kFlippedSums] = {};
};

// A lane loads the factors of four weight rows together, for the whole warp. The scales of x are in the sums.
MOIETY_DEVICE void apply_flipped_factors(Sums& sums, const GemmParams& p, const Tile& tile) {
  const int lane = ptx::fresh_thread_index() % kWarpSize;
  RowFactor loaded[kPanelRows / kWarpSize];
#pragma unroll
  for (int first = 0; first < kPanelRows; first += kWarpSize)
    loaded[first / kWarpSize] = {p.w_scales, kSpec.form, tile.group, present_row(p, tile, first + lane)};
#pragma unroll
  for (int first = 0; first < kPanelRows; first += kWarpSize) {
    const float own = loaded[first / kWarpSize].value(p.w_scales, kSpec.form);
#pragma unroll
    for (int i = 0; i < kWarpSize / 4; ++i) {
      const float factor = ptx::shuffle_sum(own, i / 2 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
      for (int row = 0; row < 2 * kBlocks; ++row)
        sums[row / 2][first / 2 + i / 2 * 4 + row % 2 * 2 + i % 2] *= factor;
    }
  }
}

// Like Outputs. A slice is a block of tokens by a block of output columns, and a warp writes its own rows.
class FlippedOutputs {
 public:
  MOIETY_DEVICE FlippedOutputs(const GemmParams& params, const Tile& tile) : params_(params), tile_(tile) {}

  MOIETY_DEVICE void fill_slice(u32 slice, const Sums& sums, int first_token, int first_column = 0) const {
    fill(slice, sums, first_token, first_column, [&](const EpilogueColumn& column, i32 row, GateAndUp z) {
      return finish(kSpec, params_, column, row, z);
    });
  }

  // Stores a GLU's preactivation, by way of the warp's own rows of the slice at this offset.
  MOIETY_DEVICE void keep(u32 slice, const Sums& sums, int first_token) const {
    const ActivationParams parameters =
        parameters_of(kSpec, params_, load_column(kSpec, params_, tile_.group, 0));
    const i32 column = tile_.first_column + lane() % kRowVectors * kVectorLength;
    const GateRows starts = Preactivation::starts(column, params_.columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto fill_half = [&](bool clamps) {
        fill(shared_at(slice), sums, first_token, 0,
             [&](const EpilogueColumn& /*column*/, i32 /*row*/, GateAndUp z) {
               if (clamps) z = for_keeping(kSpec.activation, parameters, kSpec.output, z);
               return half == 0 ? z.gate : z.up;
             });
      };
      has_clamp(parameters) ? fill_half(true) : fill_half(false);
      __syncwarp();
      constexpr int kStepRows = kWarpSize / kRowVectors;
      const int own_row = first_row() + lane() / kRowVectors;
      RowCursor<kSpec.output, kStepRows> kept(params_.preactivation, tile_.first_row + first_token + own_row,
                                              half == 0 ? starts.gate : starts.up);
#pragma unroll
      for (int row = own_row; row < own_row + kWarpTokens; row += kStepRows, kept.advance()) {
        ptx::store_if(
            first_token + row < tile_.rows && column < params_.columns, kept.at(),
            *reinterpret_cast<const uint4*>(shared_memory + slice + swizzled(row, lane() % kRowVectors)));
      }
      __syncwarp();
    }
  }

 private:
  MOIETY_DEVICE int lane() const { return thread_ % kWarpSize; }
  MOIETY_DEVICE int first_row() const { return thread_ % kWarpgroupThreads / kWarpSize * kWarpTokens; }

  // With the `value` of each preactivation.
  template <class Value>
  MOIETY_DEVICE void fill(u32 slice, const Sums& sums, int first_token, int first_column,
                          const Value& value) const {
    const float* const own = sums[first_token / kBlockRows] + first_column / 2;
#pragma unroll
    for (int vector = 0; vector < kRowVectors; vector += 2) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const i32 column =
            tile_.first_column + first_column + (vector + i / 4) * kVectorLength + lane() % 4 * 2 + i % 2;
        const i32 row =
            tile_.first_row + lesser(first_token + first_row() + i / 2 % 2 * 8 + lane() / 4, tile_.rows - 1);
        const int gate = 4 * vector + i, up = is_gated(kSpec.activation) ? gate + kBlockRows / 2 : gate;
        const EpilogueColumn terms =
            load_column(kSpec, params_, tile_.group, lesser(column, params_.columns - 1));
        values[i] = value(terms, row, preactivate(kSpec, params_, terms, row, own[gate], own[up]));
      }
      const auto pair = [&](int i) { return pack(kSpec.output, values[2 * i], values[2 * i + 1]); };
      ptx::store_matrices(slice + swizzled(first_row() + lane() % 16, vector + lane() / 16),
                          {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  int thread_ = ptx::fresh_thread_index();
  const GemmParams& params_;
  const Tile& tile_;
};

// Like TmaStore, but each warp sends its own rows of the two slices, and waits for no other.
class FlippedTmaStore {
 public:
  explicit MOIETY_DEVICE FlippedTmaStore(int consumer) : consumer_(consumer) {}

  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) {
    const FlippedOutputs outputs(args.params, tile);
    const int own_row = first_lane(ptx::fresh_thread_index()) / kWarpSize % kWarpgroupWarps * kWarpTokens;
#pragma unroll
    for (int first = 0; first < kTactic.max_tokens; first += kBlockRows) {
      const int rows = lesser(tile.rows - first - own_row, int{kWarpTokens});
      if (rows <= 0) return;
#pragma unroll
      for (int column = 0; column < kConsumerColumns; column += kBlockRows, slice_ ^= 1) {
        const u32 slice = shared_at(slice_offset(consumer_, slice_));
        if (lane_index() == 0) ptx::wait_for_store_reads<1>();
        __syncwarp();
        outputs.fill_slice(slice, sums, first, column);
        ptx::fence_async_proxy();
        __syncwarp();
        if (lane_index() == 0) {  // see Arguments::out for the coordinates
          const int3 at{tile.first_column + column, kWarpTokens - rows,
                        tile.first_row + first + own_row + rows};
          ptx::store_box(args.out, at, slice + own_row * kRowBytes);
          ptx::commit_stores();
        }
      }
    }
  }

  static MOIETY_DEVICE void drain() {
    if (lane_index() == 0) ptx::wait_for_store_reads<0>();
  }

 private:
  int consumer_;
  int slice_ = 0;
};

}  // namespace moiety::wgmma
