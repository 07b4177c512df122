// The role of the tcgen05 GEMM that turns sums into outputs. They pass through shared memory a slice at a
// time, where gates meet their ups and a thread can take adjacent columns.
#pragma once

#include "kernels/device/fp8.cuh"
#include "kernels/gemm/slice_store.cuh"
#include "kernels/gemm/tcgen05/sums.cuh"
#include "kernels/gemm/zero_tail.cuh"
#include "kernels/lora/expand.cuh"
#include "kernels/lora/prefetch.cuh"

namespace moiety::tcgen05 {

// Sums that stay in registers leave none for the columns' terms.
constexpr bool kHoldsTerms = !scales_stages(kSpec);

MOIETY_DEVICE RawSlice& raw_slice(int finisher) {
  return reinterpret_cast<RawSlice*>(shared_memory + kShared.slices)[finisher];
}

// Quantizes a GLU's output for the next GEMM. Two panels have one block of scales between them, so the two
// finishers work together: 16 lanes take a token, with 8 columns each.
template <class Fill>
MOIETY_DEVICE void requantize_slices(const GemmParams& p, const Tile& tile, const Finisher& finisher,
                                     const Fill& fill) {
  constexpr int kRowLanes = kFp8Block / kVectorLength;
  constexpr u32 kBarrier = 3;  // after those of sync_consumer
  const int own_row = (finisher.index * kWarpgroupThreads + finisher.thread) / kRowLanes;
  const int place = finisher.thread % kRowLanes * kVectorLength;
  const i32 column = tile.first_column + place;
  using Columns = VectorStore<kBlockRows, kHoldsTerms>;
  const Columns columns(p, tile.group, lesser(column, p.columns - kVectorLength));
  const float* const sums =
      raw_slice(place / kPanelColumns)[own_row] + place % kPanelColumns * Columns::kGateStride;

#pragma unroll 1
  for (int first = 0; first < tile.rows; first += kRawSliceRows) {
    ptx::sync_threads(kBarrier, 2 * kWarpgroupThreads);
    fill(first, finisher.thread);
    ptx::sync_threads(kBarrier, 2 * kWarpgroupThreads);
    const i32 row = tile.first_row + lesser(first + own_row, tile.rows - 1);
    fp8::Values values = {};  // of which this lane has half
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) values[i] = columns.rounded_output(row, sums, i);
    const float peak = column < p.columns ? fp8::peak_of(values) : 0;
    const float scale = p.out_scale.single_or(fp8::scale_for<kRowLanes>(peak));
    const uint4 codes = fp8::quantize(values, scale);
    if (first + own_row >= tile.rows || column >= p.columns) continue;
    *reinterpret_cast<uint2*>(p.out.address(DType::e4m3, row, column)) = {codes.x, codes.y};
    if (place == 0) p.out_scales.store(DType::fp32, row, column / kFp8Block, scale);
  }
}

// A warp's part of a slice: the weight rows that its own threads have.
struct LoraShare {
  static constexpr int kFragments = 2, kHalves = kRawSliceRows / lora::kHalfRows;
  int thread;

  MOIETY_DEVICE int position(int fragment) const { return thread / kWarpSize * kWarpSize + fragment * 16; }
  static MOIETY_DEVICE int token(int half) { return half * lora::kHalfRows; }
};

// Adds an adapter's product to the slice that the warp has just written, from token `first` of the panel on.
MOIETY_DEVICE void add_lora(RawSlice& raw, const lora::Argument& lora, const GemmParams& p, Tile panel,
                            int first, const LoraShare& share) {
  panel.first_row += first;
  panel.rows -= first;
  float sums[LoraShare::kHalves][LoraShare::kFragments][4] = {};
  lora::Expansion(lora, p, panel, share).add_to([&](int half, int fragment) { return sums[half][fragment]; });
  __syncwarp();
  const int lane = share.thread % kWarpSize;
#pragma unroll
  for (int i = 0; i < kRawSliceRows; ++i) {
    const int half = i / 8, fragment = i / 4 % 2;
    raw[LoraShare::token(half) + lane % 4 * 2 + i % 2][share.position(fragment) + i / 2 % 2 * 8 + lane / 4] +=
        sums[half][fragment][i % 4];
  }
}

MOIETY_DEVICE void finish_tile(const GemmParams& p, const lora::Argument& lora, const Tile& tile,
                               const Finisher& finisher, Sums& sums) {
  Tile panel = tile;
  panel.first_column += finisher.panel() * kPanelColumns;
  const bool scaled = has_sum_factors(kSpec, p, tile.group);
  const float factor = scaled ? operand_tile::sum_factor(p, panel, finisher.thread) : 1;
  RawSlice& raw = raw_slice(finisher.index);
  const auto fill = [&](int first, int thread) {
    Slice slice;
    sums.read(slice, tile, first);
#pragma unroll
    for (int i = 0; i < kRawSliceRows; ++i) raw[i][thread] = slice[i] * factor;
    if constexpr (kSpec.lora.present()) add_lora(raw, lora, p, panel, first, {thread});
  };

  lora::prefetch_expansion<kPanelRows, kTactic.max_tokens>(lora, p, panel, kPanelColumns);
  sums.wait(p, tile);
  if constexpr (kSpec.requantizes) {
    requantize_slices(p, tile, finisher, fill);
  } else if (panel.first_column < p.columns && finisher.first_token() < tile.rows) {
    store_slices<kTactic.max_tokens, kHoldsTerms, kSliceStride>(p, panel, finisher.index, raw,
                                                                finisher.first_token(), fill);
  } else {
    sums.skip();
  }
}

// `warp` counts the finishers' own.
MOIETY_DEVICE void finish_tiles(const Launch& launch, const lora::Argument& lora, ptx::TensorAddress memory,
                                int warp) {
  const int quarter = warp % kWarpgroupWarps * kWarpSize;
  const Finisher finisher{warp / kWarpgroupWarps, quarter + lane_index(), memory.from_lane(quarter)};
  TileQueue queue;
  Sums sums(finisher);
  Tile tile = queue.pop();
  for (; tile.group >= 0; tile = queue.pop()) finish_tile(launch.of(tile).params, lora, tile, finisher, sums);
  zero_tail(kSpec, launch.routed().params, tile.first_row, warp, kFinisherWarps);
}

}  // namespace moiety::tcgen05
