// The mma family's tactics and shared memory. The kernel and the planner both read them here.
#pragma once

#include "kernels/common/tiles/operand_tile.h"

namespace moiety::mma {

using namespace operand_tile;

struct Tactic {
  int panels;  // of weights
  int max_tokens;
  int row_warps, token_warps;  // see warp_operands.cuh
  int stages, blocks_per_sm;
  bool ragged;  // the last vector of a row in memory may be partial, which costs arithmetic for every copy
  bool rounds_first;          // the epilogue is that of rounded_store.cuh
  int row_bytes = kRowBytes;  // of K in a stage. With 16-bit weights it may be half of that

  MOIETY_INLINE constexpr int warps() const { return row_warps * token_warps; }
  MOIETY_INLINE constexpr int threads() const { return warps() * kWarpSize; }
  MOIETY_INLINE constexpr int weight_rows() const { return panels * kPanelRows; }
  // Of each block, in one warp.
  MOIETY_INLINE constexpr int warp_rows() const { return panels * kBlockRows / row_warps; }
};

// A stage is its weights, its tokens and its scales. The epilogue borrows one.
struct SharedPlan {
  int tokens, scales;  // offsets in a stage
  int stage_bytes, bytes;
};

MOIETY_INLINE constexpr SharedPlan shared_plan(const GemmSpec& spec, const Tactic& tactic) {
  SharedPlan plan{};
  plan.tokens = round_up(weight_bytes(spec, tactic.weight_rows()) * tactic.row_bytes / kRowBytes, kRowBytes);
  plan.scales = plan.tokens + token_sheets(spec) * tactic.max_tokens * tactic.row_bytes;
  plan.stage_bytes =
      plan.scales + round_up(scale_bytes(spec, tactic.weight_rows(), tactic.max_tokens), kRowBytes);
  plan.bytes = tactic.stages * plan.stage_bytes;
  return plan;
}

// All warps multiply as many steps of tokens as the busiest, so groups are cut where all are equally busy.
MOIETY_INLINE constexpr TileShape tile_shape(const GemmSpec& spec, const Tactic& tactic) {
  TileShape shape = panels_by_tokens(spec, tactic.panels, tactic.max_tokens);
  shape.step *= tactic.token_warps;
  return shape;
}

}  // namespace moiety::mma
