// The scaled_mma family's tactics, shared memory and arguments. The kernel and the planner both read them
// here.
#pragma once

#include "kernels/common/tiles/channel_sizes.h"
#include "kernels/common/tiles/weight_boxes.h"
#include "kernels/common/views/tensor_map.h"

namespace moiety::scaled_mma {

using namespace operand_tile;

constexpr int kConsumers = 2;  // warpgroups
constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
constexpr int kEvenRegisters = 65536 / kThreads / 8 * 8;

// A tile is one panel of weights. Its warps form the grid of warp_operands.cuh, so that each of an SM's four
// tensor cores has two of them, with the same weight rows.
struct Tactic {
  int max_tokens;  // a multiple of `token_warps` steps
  int stages;      // fewer than kQueueDepth
  int row_warps = 4, token_warps = kConsumers;
  static constexpr int row_bytes = kRowBytes;

  MOIETY_INLINE constexpr int warps() const { return row_warps * token_warps; }
  MOIETY_INLINE constexpr int weight_rows() const { return kPanelRows; }
  MOIETY_INLINE constexpr int warp_rows() const { return kBlockRows / row_warps; }  // of each block
  MOIETY_INLINE constexpr bool moves_registers() const { return max_tokens > 128; }
};

MOIETY_INLINE constexpr TileShape tile_shape(const GemmSpec& spec, const Tactic& tactic) {
  return panels_by_tokens(spec, 1, tactic.max_tokens);
}

// Block-scaled weights lie in a stage as [unit][row][codes], and their scales as [unit][row][group].
MOIETY_INLINE constexpr int stage_units(const GemmSpec& spec) { return stage_depth(spec) / packed::kDepth; }
MOIETY_INLINE constexpr int unit_row_bytes(const GemmSpec& spec) {
  return spec.unit().scales() / packed::kRows;
}

// What a tile's weights bring in one stage, with the scales of their units.
MOIETY_INLINE constexpr int loaded_weight_bytes(const GemmSpec& spec) {
  if (!spec.is_block_scaled()) return weight_bytes(spec, kPanelRows);
  return stage_units(spec) * kPanelRows / packed::kRows * spec.unit().bytes();
}

// The epilogue borrows a stage for its warps' slices.
constexpr int kSlicesBytes = 18 * 1024;

// Byte offsets from a 1024-byte boundary, which is the period of the swizzle.
struct SharedPlan {
  int weight_bytes, stage_bytes;  // a stage is its weights, then its tokens; the stages start at 0
  // For each stage. Within it they would cost a whole period, and so often a stage. Those of block-scaled
  // weights follow the tokens'.
  int scale_bytes, scales;
  int tiles, tile_ready, full, empty;
  int bytes;
};

MOIETY_INLINE constexpr SharedPlan shared_plan(const GemmSpec& spec, const Tactic& tactic) {
  SharedPlan plan{};
  if (spec.is_block_scaled()) {
    plan.weight_bytes = stage_units(spec) * kPanelRows * unit_row_bytes(spec);
    plan.scale_bytes = (tactic.max_tokens + kPanelRows) * micro_scale_bytes(spec);
  } else {
    plan.weight_bytes = round_up(weight_offset(spec, kPanelRows), 8 * kRowBytes);
    plan.scale_bytes = scale_bytes(spec, kPanelRows, tactic.max_tokens);
  }
  plan.stage_bytes =
      greater(plan.weight_bytes + token_sheets(spec) * tactic.max_tokens * kRowBytes, int{kSlicesBytes});
  plan.scales = tactic.stages * plan.stage_bytes;
  plan.tiles = plan.scales + tactic.stages * plan.scale_bytes;
  plan.tile_ready = plan.tiles + kQueueDepth * static_cast<int>(sizeof(Tile));
  plan.full = plan.tile_ready + kQueueDepth * kBarrierBytes;
  plan.empty = plan.full + tactic.stages * kBarrierBytes;
  plan.bytes = plan.empty + tactic.stages * kBarrierBytes;
  return plan;
}

// src/plan/tma_operands.h describes the maps and the hints.
struct Arguments {
  TensorMap weights;
  TensorMap weight_scales;  // only of a block-scaled GEMM
  TensorMap tokens;         // unused with a gather
  GemmParams params;
  bool streams_weights;
  i32 guessed_depth;
};

}  // namespace moiety::scaled_mma
