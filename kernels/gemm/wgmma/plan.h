// The wgmma family's tactics, shared memory and arguments. The kernel and the planner both read them here.
#pragma once

#include "kernels/common/formats/fp8_tables.h"
#include "kernels/common/tiles/channel_sizes.h"
#include "kernels/common/tiles/weight_boxes.h"
#include "kernels/common/views/tensor_map.h"

namespace moiety::wgmma {

using namespace operand_tile;

struct Tactic {
  int consumers;   // warpgroups, each with one panel of weights
  int max_tokens;  // of one block's tile; above 192 the sums would spill
  int stages;      // fewer than kQueueDepth
  int cluster;     // blocks that work on one tile
  // The output is staged for TMA in slices of `slice_tokens` rows, `slices` of them for each consumer.
  // With none, threads store it, by way of one slice of raw sums.
  int slice_tokens, slices;
  int blocks_per_sm = 1;
  // A cluster's blocks split K; see split_sums.cuh. Otherwise they are a pair, which shares a tile's weights
  // and splits its tokens.
  bool splits_k = false;
  // Tokens are on wgmma's M side. Any slices are then two of a whole block, and `slice_tokens` is one
  // warp's.
  bool flipped = false;
  // Each stage's sums are scaled, and not its packed weights. That changes how they round.
  bool scales_sums = false;
  bool carries = false;  // K is longer than a chain
  // A gradient's preactivation follows K through the ring; see gradient_store.cuh.
  bool feeds_gradient = false;

  MOIETY_INLINE constexpr int k_parts() const { return splits_k ? cluster : 1; }
  MOIETY_INLINE constexpr int token_parts() const { return splits_k ? 1 : cluster; }
  MOIETY_INLINE constexpr int token_step() const { return flipped ? kBlockRows : kTokenStep; }
  MOIETY_INLINE constexpr int threads() const { return (1 + consumers) * kWarpgroupThreads; }
  MOIETY_INLINE constexpr bool moves_registers() const { return consumers * blocks_per_sm > 1; }
  MOIETY_INLINE constexpr int even_registers() const { return 65536 / (threads() * blocks_per_sm) / 8 * 8; }
  MOIETY_INLINE constexpr int weight_rows() const { return consumers * kPanelRows; }
};

MOIETY_INLINE constexpr TileShape tile_shape(const GemmSpec& spec, const Tactic& tactic) {
  TileShape shape = panels_by_tokens(spec, tactic.consumers, tactic.token_parts() * tactic.max_tokens);
  // A pair is as slow as its fuller block, and such steps are too long to leave them uneven.
  if (tactic.flipped) shape.step = tactic.token_parts() * tactic.token_step();
  return shape;
}

// However narrow it is, a wgmma keeps its warp's scheduler for about 13 cycles to read the weights, and no
// decoding is issued meanwhile. So the narrowest tiles are left to mma.sync, which gives the same bits.
constexpr int kWarpTileTokens = 8;
MOIETY_INLINE constexpr bool multiplies_by_warps(const GemmSpec& spec, const Tactic& tactic) {
  return decodes(spec) && !spec.x_zipped && !spec.transposed && tactic.max_tokens <= 64;
}

// See Chain in fp8_decoded_products.cuh.
constexpr i32 kChainDepth = 2048;
MOIETY_INLINE constexpr bool adds_in_chains(const GemmSpec& spec) { return spec.x_zipped && !promotes(spec); }

// Blocks that split K exchange their sums in this many rounds, each with an inbox and a barrier.
constexpr int kSumRounds = 2;

// Byte offsets from a 1024-byte boundary, which is the period of the swizzle.
struct SharedPlan {
  int weight_bytes, stage_bytes;  // a stage is its weights, then its tokens; the stages start at 0
  int slice_bytes, staging;
  int scale_bytes, scales;  // for each stage
  int inbox_bytes, inboxes;
  int carried, tables;
  int tiles, tile_ready, full, empty, delivered;
  int bytes;
};

MOIETY_INLINE constexpr SharedPlan shared_plan(const GemmSpec& spec, const Tactic& tactic) {
  SharedPlan plan{};
  plan.weight_bytes = round_up(weight_offset(spec, tactic.weight_rows()), 8 * kRowBytes);
  plan.stage_bytes = plan.weight_bytes + token_sheets(spec) * tactic.max_tokens * kRowBytes;
  plan.slice_bytes =
      tactic.slices > 0 ? output_blocks(spec) * tactic.slice_tokens * kRowBytes : kRawSliceBytes;
  if (tactic.flipped && tactic.slices > 0) plan.slice_bytes = kBlockBytes;
  plan.staging = tactic.stages * plan.stage_bytes;
  plan.scale_bytes = scale_bytes(spec, tactic.weight_rows(), tactic.max_tokens);
  plan.scales = plan.staging + tactic.consumers * greater(tactic.slices, 1) * plan.slice_bytes;
  const int rounds = tactic.splits_k ? kSumRounds : 0;
  plan.inbox_bytes = tactic.weight_rows() * tactic.max_tokens * static_cast<int>(sizeof(float));
  plan.inboxes = plan.scales + tactic.stages * plan.scale_bytes;
  plan.carried = plan.inboxes + rounds * plan.inbox_bytes;
  plan.tables =
      plan.carried + (tactic.carries ? tactic.weight_rows() * tactic.max_tokens * kElementBytes : 0);
  plan.tiles = plan.tables + (spec.x_zipped ? packed::fp8_tables(spec.unit()) * packed::kFp8TableBytes : 0);
  plan.tile_ready = plan.tiles + kQueueDepth * static_cast<int>(sizeof(Tile));
  plan.full = plan.tile_ready + kQueueDepth * kBarrierBytes;
  plan.empty = plan.full + tactic.stages * kBarrierBytes;
  plan.delivered = plan.empty + tactic.stages * kBarrierBytes;
  plan.bytes = plan.delivered + rounds * kBarrierBytes;
  return plan;
}

struct Arguments {
  TensorMap weights, tokens;  // see src/plan/tma_operands.h; gathered tokens have none
  // Stores must stop at the end of a group, but TMA clips only at the end of a dimension. So rows get two
  // dimensions of equal stride, [rows + 1, slice_tokens, columns], from a base `slice_tokens` rows early.
  // A box at (row + n, slice_tokens - n) then starts at `row` and is clipped after n rows.
  // If the tactic `feeds_gradient`, this is instead the preactivation, in boxes of a raw slice's rows.
  TensorMap out;
  GemmParams params;
  // Weights that are read only once are marked to leave L2 first.
  bool streams_weights;
  // How far along K each block asks L2 for a guess at its first weights, before the offsets are known.
  i32 guessed_depth;
};

}  // namespace moiety::wgmma
