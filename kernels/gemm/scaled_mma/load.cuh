// The producer roles of the scaled_mma kernel. Each function is run by whole warps.
#pragma once

#include "kernels/device/either.cuh"
#include "kernels/gemm/boxes.cuh"
#include "kernels/gemm/gather.cuh"
#include "kernels/gemm/micro_scales.cuh"
#include "kernels/gemm/scaled_mma/pipeline.cuh"
#include "kernels/gemm/stage_scales.cuh"

namespace moiety::scaled_mma {

constexpr int kBoxes = kPanelRows / kBoxRows;

MOIETY_DEVICE void prefetch_likely_weights(const Launch& launch) {
  const Tile tile = likely_first_tile(launch.routed().params, launch.shared().params,
                                      tile_shape(kSpec, kTactic), blockIdx.x);
  if (tile.group < 0) return;
  const Arguments& args = launch.of(tile);
  prefetch_weights<kBoxes>(args.weights, args.params, tile, launch.routed().guessed_depth);
}

MOIETY_DEVICE void load_weight_tile(const Arguments& args, const Tile& tile, Stage& stage) {
  const GemmParams& p = args.params;
  const int2 expert = ptx::expert_digits(p.w, tile.group);
  const bool streams = args.streams_weights && tile.sole_reader;
  const auto policy = streams ? ptx::CachePolicy::evict_first() : ptx::CachePolicy::normal();

#pragma unroll 1
  for (i32 k = 0; k < p.k; k += kStageDepth, stage.advance()) {
    stage.wait_until_empty();
    if (!ptx::elect_one()) continue;
    const StageParts to = stage.parts();
    stage.full().arrive_and_expect(loaded_weight_bytes(kSpec));
#pragma unroll
    for (int position = 0; position < kPanelRows; position += kBoxRows) {
      const i32 row = weight_row(kSpec, p.columns, tile.first_column, position);
      if constexpr (kBlockScaled) {
#pragma unroll
        for (int unit = 0; unit < kStageUnits; ++unit) {
          const i32 first = k + unit * packed::kDepth;
          ptx::load_box(shared_at(to.weights + codes_offset(unit, position)), args.weights,
                        codes_at(row, first, tile.group), stage.full(), policy);
          ptx::load_box(shared_at(to.scales + weight_scales_offset(unit, position)), args.weight_scales,
                        box_at(row, first, expert), stage.full(), policy);
        }
      } else {
        ptx::load_box(shared_at(to.weights + weight_offset(kSpec, position)), args.weights,
                      box_at(row, k, expert), stage.full(), policy);
      }
    }
  }
}

MOIETY_DEVICE void schedule_and_load_weights(const Launch& launch) {
  const GemmParams& p = launch.routed().params;
  Schedule schedule(p, launch.shared().params, tile_shape(kSpec, kTactic));
  TileQueue queue;
  Stage stage;
  for (u32 number = blockIdx.x;; number = draw_tile_number<1>(p.tile_counter, number)) {
    queue.push(schedule.tile(number));
    const Tile tile = queue.pop();
    if (tile.group < 0) return;
    const Arguments& args = launch.of(tile);
    prefetch_terms<kTactic.weight_rows()>(args.params, tile);
    load_weight_tile(args, tile, stage);
  }
}

MOIETY_DEVICE void load_tokens(const Launch& launch) {
  TileQueue queue;
  Stage stage;
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop()) {
    const Arguments& args = launch.of(tile);
    const int rows = round_up<int>(tile.rows, kTokenStep);
#pragma unroll 1
    for (i32 k = 0; k < args.params.k; k += kStageDepth, stage.advance()) {
      stage.wait_until_empty();
      if (ptx::elect_one())
        load_token_boxes<kTactic.max_tokens>(stage.tokens(), args.tokens, tile.first_row, rows, k,
                                             stage.full());
    }
  }
}

// Of the scales that threads copy: x's, and those of FP8 weights.
template <int kWarps>
using Scales = Either<kBlockScaled, MicroScaleLoader<kWarps * kWarpSize, kTactic.max_tokens>,
                      ScaleLoader<kWarps * kWarpSize>>;

template <int kWarps>
MOIETY_DEVICE Scales<kWarps> scales_of(const GemmParams& p, const Tile& tile, int thread,
                                       PaddedRows& padded) {
  if constexpr (kBlockScaled) {
    return {p, tile, thread, padded.first_of(p, tile)};
  } else {
    return {p, tile, thread};
  }
}

template <int kWarps>
MOIETY_DEVICE void load_scales(const Launch& launch, int warp) {
  TileQueue queue;
  Stage stage;
  PaddedRows padded;
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop()) {
    const GemmParams& p = launch.of(tile).params;
    auto scales = scales_of<kWarps>(p, tile, warp * kWarpSize + lane_index(), padded);
#pragma unroll 1
    for (i32 k = 0; k < p.k; k += kStageDepth, stage.advance()) {
      stage.wait_until_empty();
      scales.start(shared_at(stage.scales()));
      scales.arrive(stage.full());
    }
  }
  ptx::wait_for_copies();
}

MOIETY_DEVICE void gather_tokens(const Launch& launch, int warp) {
  TileQueue queue;
  Stage stage;
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop())
    gather_tile<kGatherWarps, kTactic.max_tokens, Scales<kGatherWarps>>(launch.of(tile).params, tile, tile,
                                                                        warp, stage);
  ptx::wait_for_copies();
}

}  // namespace moiety::scaled_mma
