// The producer roles of the wgmma kernel. Each function is run by whole warps.
#pragma once

#include "kernels/gemm/boxes.cuh"
#include "kernels/gemm/gather.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/gemm/transposed.cuh"
#include "kernels/gemm/wgmma/gradient_stages.cuh"
#include "kernels/gemm/wgmma/handover.cuh"
#include "kernels/lora/prefetch.cuh"

namespace moiety::wgmma {

using Launch = Joined<Arguments>;

// Each block of a pair reads half of the boxes, for both.
constexpr int kBoxes = kTactic.weight_rows() / kBoxRows / kTokenParts;

// Memory would be idle while the rows are sorted or recoded. So a block asks for its likely first weights.
// Should that guess be off, another block will most likely read them.
MOIETY_DEVICE void prefetch_likely_weights(const Launch& launch) {
  const Tile tile = likely_first_tile(launch.routed().params, launch.shared().params,
                                      tile_shape(kSpec, kTactic), blockIdx.x / kTactic.cluster);
  if (kSpec.up_from_counts && tile.group < 0) return;
  const Arguments& args = launch.of(tile);
  const GemmParams& p = args.params;
  const int position = (static_cast<int>(token_part()) * kBoxes + lane_index() % kBoxes) * kBoxRows;
  const i32 row = weight_row(kSpec, p.columns, tile.first_column, position);
  for (i32 k = lane_index() / kBoxes * kStageDepth; k < launch.routed().guessed_depth;
       k += kWarpSize / kBoxes * kStageDepth)
    ptx::prefetch_box(args.weights, box_at(row, OwnK::of(p).first + k, {tile.group, 0}),
                      ptx::CachePolicy::evict_first());
}

MOIETY_DEVICE void load_weight_tile(const Arguments& args, const Tile& tile, Stage& stage) {
  const GemmParams& p = args.params;
  const int2 expert = ptx::expert_digits(p.w, tile.group);
  const int first_position = static_cast<int>(token_part()) * kBoxes * kBoxRows;
  const bool streams = args.streams_weights && tile.sole_reader;
  const auto policy = streams ? ptx::CachePolicy::evict_first() : ptx::CachePolicy::normal();
  const OwnK own = OwnK::of(p);

#pragma unroll 1
  for (i32 k = own.first; k < own.end; k += kStageDepth, stage.advance()) {
    stage.wait_until_empty();
    if (!ptx::elect_one()) continue;
    stage.full().arrive_and_expect(weight_bytes(kSpec, kTactic.weight_rows()));
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int position = first_position + box * kBoxRows;
      const i32 row = weight_row(kSpec, p.columns, tile.first_column, position);
      const int4 at = kSpec.transposed ? transposed_box(tile, position, k, expert) : box_at(row, k, expert);
      const u32 to = stage.weights() + weight_offset(kSpec, position);
      if constexpr (kPaired) {
        ptx::multicast_box(to, args.weights, at, stage.full(), policy, 0b11);
      } else {
        ptx::load_box(to, args.weights, at, stage.full(), policy);
      }
    }
  }
}

MOIETY_DEVICE void schedule_and_load_weights(const Launch& launch) {
  Schedule schedule(launch.routed().params, launch.shared().params, tile_shape(kSpec, kTactic));
  TileQueue queue;
  Stage stage;
  const bool leads = token_part() == 0;
  for (u32 number = blockIdx.x / kTactic.cluster;;) {
    if (leads) {
      const Tile whole = schedule.tile(number);
      queue.push(kPaired ? share_of(whole, kTokenParts, lane_index(), kTactic.token_step()) : whole);
    }
    const Tile tile = queue.pop();
    if (tile.group < 0) return;
    const Arguments& args = launch.of(tile);
    prefetch_terms<kTactic.weight_rows()>(args.params, tile);
    load_weight_tile(args, tile, stage);
    GradientStages::load(args, tile, stage);
    // Blocks that split K each keep the schedule for themselves, so their clusters take turns.
    if (leads)
      number = draw_tile_number<kTactic.cluster>(kKParts > 1 ? nullptr : launch.routed().params.tile_counter,
                                                 number);
  }
}

// Finding the rows' adapters takes two trips to memory, which the `kWarps` warps that load the tokens can
// spare at a tile's start, and the consumers not.
template <int kWarps>
MOIETY_DEVICE void prefetch_lora(const lora::Argument& lora, const GemmParams& p, const Tile& tile) {
  lora::prefetch_expansion<kWarps * kWarpSize, kTactic.max_tokens>(lora, p, tile,
                                                                   kTactic.consumers * kConsumerColumns);
}

MOIETY_DEVICE void load_tokens(const Launch& launch, const lora::Argument& lora) {
  TileQueue queue;
  Stage stage;
  InputGate gate(launch.routed().params);
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop()) {
    const Arguments& args = launch.of(tile);
    const OwnK own = OwnK::of(args.params);
    prefetch_lora<1>(lora, args.params, tile);
    gate.wait_for(args.params, tile);
    const int rows = round_up<int>(tile.rows, kTokenStep);
#pragma unroll 1
    for (i32 k = own.first; k < own.end; k += kStageDepth, stage.advance()) {
      stage.wait_until_empty();
      if (ptx::elect_one())
        load_token_boxes<kTactic.max_tokens>(stage.tokens(), args.tokens, tile.first_row, rows, k,
                                             stage.full());
    }
    GradientStages::pass(tile, stage, /*once_a_warp=*/true);
  }
}

static_assert(kKParts == 1 || !kLoadsScales);  // a ScaleLoader starts at the start of K

MOIETY_DEVICE void load_scales(const Launch& launch, int warp) {
  TileQueue queue;
  Stage stage;
  InputGate gate(launch.routed().params);
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop()) {
    const GemmParams& p = launch.of(tile).params;
    gate.wait_for(p, tile);
    AnyScaleLoader<kScaleWarps * kWarpSize> scales(p, tile, warp * kWarpSize + lane_index());
#pragma unroll 1
    for (i32 k = 0; k < p.k; k += kStageDepth, stage.advance()) {
      stage.wait_until_empty();
      scales.start(shared_at(stage.scales()));
      scales.arrive(stage.full());
    }
    GradientStages::pass(tile, stage);
  }
  ptx::wait_for_copies();
}

MOIETY_DEVICE void gather_tokens(const Launch& launch, const lora::Argument& lora, int warp) {
  TileQueue queue;
  Stage stage;
  for (Tile tile = queue.pop(); tile.group >= 0; tile = queue.pop()) {
    prefetch_lora<kGatherWarps>(lora, launch.of(tile).params, tile);
    gather_tile<kGatherWarps, kTactic.max_tokens, AnyScaleLoader<kGatherWarps * kWarpSize>, OwnK>(
        launch.of(tile).params, tile, tile, warp, stage);
    GradientStages::pass(tile, stage);
  }
  ptx::wait_for_copies();
}

}  // namespace moiety::wgmma
