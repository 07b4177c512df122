// A GEMM's operands as boxes of the tensor maps in src/plan/tma_operands.h.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/common/tiles/weight_boxes.h"
#include "kernels/device/warp.cuh"
#include "kernels/gemm/stage_scales.cuh"
#include "kernels/ptx/tma.cuh"

namespace moiety::operand_tile {

constexpr int kBoxRows = weight_box_rows(kSpec);

// Of weights that are not block-scaled.
MOIETY_DEVICE int4 box_at(u32 row, u32 k, int2 expert) {
  if constexpr (kSpec.form.is_packed())
    return make_int4(0, row / packed::kRows, k / packed::kDepth, expert.x);
  if constexpr (kSpec.w_storage == Storage::row_major) return make_int4(k, row, expert.x, expert.y);
  return make_int4(row, k, expert.x, expert.y);
}

// Of transposed ones: the box that goes to row `position` of a stage. A panel's two lie one below the other.
MOIETY_DEVICE int4 transposed_box(const Tile& tile, int position, i32 k, int2 expert) {
  return box_at(k + position % kPanelRows, tile.first_column + position / kPanelRows * kPanelRows, expert);
}

// Of block-scaled ones: one unit deep.
MOIETY_DEVICE ptx::Place5 codes_at(u32 row, u32 k, i32 expert) {
  return {0, make_int4(0, row / packed::kRows, k / packed::kDepth, expert)};
}

// The box that starts at row `position` of a tile's weights.
MOIETY_DEVICE auto weight_box(const GemmParams& p, const Tile& tile, int position, i32 k, int2 expert) {
  const i32 row = weight_row(kSpec, p.columns, tile.first_column, position);
  if constexpr (kSpec.is_block_scaled()) {
    return codes_at(row, k, expert.x);
  } else {
    return box_at(row, k, expert);
  }
}

// Memory would be idle while the rows are sorted or recoded. So a warp asks L2 for the start of its block's
// likely first tile, which has `kBoxes` boxes side by side.
template <int kBoxes>
MOIETY_DEVICE void prefetch_weights(const TensorMap& map, const GemmParams& p, const Tile& tile, i32 depth) {
  constexpr int kBoxDepth = kSpec.form.is_packed() ? packed::kDepth : stage_depth(kSpec);
  for (i32 k = lane_index() / kBoxes * kBoxDepth; k < depth; k += kWarpSize / kBoxes * kBoxDepth) {
    ptx::prefetch_box(map, weight_box(p, tile, lane_index() % kBoxes * kBoxRows, k, {tile.group, 0}),
                      ptx::CachePolicy::evict_first());
  }
}

// A tile's few scales and biases lie apart from its weights. Whoever multiplies would wait for memory for
// them, with a full ring. Called by a whole warp, for a tile of so many weight rows.
template <int kWeightRows>
MOIETY_DEVICE void prefetch_terms(const GemmParams& p, const Tile& tile) {
  static_assert(kWeightRows <= 8 * kWarpSize);  // a lane for every sector of floats
  const WeightScales& all = p.w_scales;
  if constexpr (decodes(kSpec) &&
                (Bounds::unit_varies(kSpec.input, kSpec.unit()) || Bounds::marks_rows(kSpec.unit())))
    ptx::prefetch_line(all.bounds.of(tile.group));
  const i32 row = present_row(p, tile, lane_index() * (kWeightRows / kWarpSize));
  if constexpr (kSpec.form.row_factors && !kSpec.transposed) {
    if (RowFactor::has_scales(all, kSpec.form)) ptx::prefetch_line(all.scales.address(tile.group, row));
    if (RowFactor::has_globals(all, kSpec.form)) ptx::prefetch_line(all.globals.address(tile.group, row));
  }
  if constexpr (kSpec.bias != DType::none) ptx::prefetch_line(p.bias.address(kSpec.bias, tile.group, row));
}

// One thread's loads of a stage's tokens, and its arrival on `full`. A sheet has room for `kMostTokens`, and
// `rows` are whole steps. So the last box may bring rows of the next group. They feed only sums that are
// never stored.
template <int kMostTokens>
MOIETY_DEVICE void load_token_boxes(u32 to, const TensorMap& map, i32 first_row, int rows, i32 k,
                                    ptx::Barrier full) {
  constexpr int kSheets = token_sheets(kSpec);
  full.arrive_and_expect(kSheets * rows * kRowBytes);
#pragma unroll 1
  for (int row = 0; row < rows; row += kTokenStep) {
#pragma unroll
    for (int sheet = 0; sheet < kSheets; ++sheet) {
      ptx::load_box(to + sheet * kMostTokens * kRowBytes + row * kRowBytes, map,
                    int2{input_elements(kSpec, k) + sheet * kDepth, first_row + row}, full);
    }
  }
}

}  // namespace moiety::operand_tile
