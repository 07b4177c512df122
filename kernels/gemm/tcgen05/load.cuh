// The roles of the tcgen05 GEMM that fill the stages. Each function is run by whole warps.
#pragma once

#include "kernels/device/either.cuh"
#include "kernels/gemm/boxes.cuh"
#include "kernels/gemm/gather.cuh"
#include "kernels/gemm/stage_scales.cuh"
#include "kernels/gemm/tcgen05/block_scales.cuh"

namespace moiety::tcgen05 {

constexpr int kBoxes = kTactic.weight_rows() / kBoxRows;
constexpr int kBlockColumns = kTactic.panels * kPanelColumns;

// Beside FP4 rows a stage has two units of weights. Each fills a sheet of half-length rows.
constexpr int kWeightSheets = is_paired(kSpec.input) ? 2 : 1;
constexpr int kSheetDepth = kStageDepth / kWeightSheets;

MOIETY_DEVICE void prefetch_likely_weights(const Launch& launch) {
  Tile tile = likely_first_tile(launch.routed().params, launch.shared().params, tile_shape(kSpec, kTactic),
                                blockIdx.x / kTactic.blocks);
  if (tile.group < 0) return;
  tile.first_column += Team::rank() * kBlockColumns;
  const Arguments& args = launch.of(tile);
  prefetch_weights<kBoxes>(args.weights, args.params, tile, launch.routed().guessed_depth);
}

MOIETY_DEVICE void load_weight_tile(const Arguments& args, const Tile& tile, Stage& stage) {
  // A barrier counts the bytes that are read, and not those over which they are spread.
  constexpr int kBytes = weight_bytes(kSpec, kTactic.weight_rows()) / (spreads_codes(kSpec) ? 2 : 1);
  const GemmParams& p = args.params;
  const int2 expert = ptx::expert_digits(p.w, tile.group);
  const bool streams = args.streams_weights && tile.sole_reader;
  const auto policy = streams ? ptx::CachePolicy::evict_first() : ptx::CachePolicy::normal();

#pragma unroll 1
  for (i32 k = 0; k < p.k; k += kStageDepth, stage.advance()) {
    stage.wait_until_empty();
    if (!ptx::elect_one()) continue;
    stage.full().arrive_and_expect(kBytes);
#pragma unroll
    for (int box = 0; box < kWeightSheets * kBoxes; ++box) {
      ptx::load_box(stage.weights() + weight_offset(kSpec, box * kBoxRows) / kWeightSheets, args.weights,
                    weight_box(p, tile, box % kBoxes * kBoxRows, k + box / kBoxes * kSheetDepth, expert),
                    stage.full(), policy);
    }
  }
}

// Block 0 draws the tiles of a pair.
MOIETY_DEVICE void schedule_and_load_weights(const Launch& launch) {
  const GemmParams& routed = launch.routed().params;
  Schedule schedule(routed, launch.shared().params, tile_shape(kSpec, kTactic));
  TileQueue queue;
  Stage stage;
  for (u32 number = blockIdx.x / kTactic.blocks;;) {
    if (Team::rank() == 0) {
      Tile next = schedule.tile(number);
      next.first_column += lane_index() % kTactic.blocks * kBlockColumns;
      queue.push(next);
    }
    const Tile tile = queue.pop();
    if (tile.group < 0) return;
    prefetch_terms<kTactic.weight_rows()>(launch.of(tile).params, tile);
    load_weight_tile(launch.of(tile), tile, stage);
    if (Team::rank() == 0) number = draw_tile_number<kTactic.blocks>(routed.tile_counter, number);
  }
}

// Like ScaleLoader, for stages that have no scales.
struct NoScales {
  MOIETY_DEVICE NoScales(const GemmParams& /*p*/, const Tile& /*tile*/, int /*thread*/) {}
  static MOIETY_DEVICE void start(u32 /*to*/) {}
  static MOIETY_DEVICE void arrive(ptx::Barrier full) { ptx::arrive_after_copies(full); }
};

using Scales = Either<kSpec.is_block_scaled(), BlockScaleLoader,
                      Either<scales_stages(kSpec), ScaleLoader<kTokenWarps * kWarpSize>, NoScales>>;

// A pair's instruction takes the first half of its tokens from block 0, and the rest from block 1.
MOIETY_DEVICE Tile loaded_part(Tile tile) {
  if constexpr (kTactic.blocks > 1) {
    const int half = width_of(tile) / 2, skipped = Team::rank() * half;
    tile.first_row += skipped;
    tile.rows = lesser(greater(tile.rows - skipped, 0), half);
  }
  return tile;
}

MOIETY_DEVICE auto scales_of(const GemmParams& p, const Tile& tile, int thread, PaddedRows& padded) {
  if constexpr (kSpec.is_block_scaled()) {
    return BlockScaleLoader(p, tile, thread, padded.first_of(p, tile));
  } else {
    return Scales(p, tile, thread);
  }
}

MOIETY_DEVICE void load_token_tile(const Arguments& args, const Tile& tile, int warp, Stage& stage,
                                   PaddedRows& padded) {
  const GemmParams& p = args.params;
  const Tile part = loaded_part(tile);
  if constexpr (kSpec.gather) {
    gather_tile<kTokenWarps, kTactic.loaded_tokens(), Scales>(p, part, tile, warp, stage);
  } else {
    auto scales = scales_of(p, tile, warp * kWarpSize + lane_index(), padded);
    const int rows = round_up<int>(part.rows, kTokenStep);
#pragma unroll 1
    for (i32 k = 0; k < p.k; k += kStageDepth, stage.advance()) {
      stage.wait_until_empty();
      if (warp == 0 && ptx::elect_one())
        load_token_boxes<kTactic.loaded_tokens()>(stage.tokens(), args.tokens, part.first_row, rows, k,
                                                  stage.full());
      if constexpr (kLoadsScales) {
        scales.start(shared_at(stage.scales()));
        scales.arrive(stage.full());
      }
    }
  }
}

MOIETY_DEVICE void load_tokens(const Launch& launch, int warp) {
  TileQueue queue;
  Stage stage;
  PaddedRows padded;
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop())
    load_token_tile(launch.of(tile), tile, warp, stage, padded);
  ptx::wait_for_copies();
}

}  // namespace moiety::tcgen05
