// How the tensor-core families hold their operands in shared memory. Sizes are those of 16-bit
// operands; FP8 ones fill the same bytes with twice the depth.
#pragma once

#include "kernels/common/steps/epilogue.h"
#include "kernels/common/tiles/banks.h"
#include "kernels/common/tiles/tiling.h"

namespace moiety::operand_tile {

constexpr int kElementBytes = 2;
constexpr int kVectorLength = kVectorBytes / kElementBytes;
constexpr int kRowBytes = kCacheLineBytes;  // see `swizzled`
constexpr int kRowVectors = kRowBytes / kVectorBytes;
constexpr int kDepth = kRowBytes / kElementBytes;  // of K in one stage

// Weights come in blocks of 64 rows by 64 of K, in the major order that they have in memory. Two blocks make
// a panel. When gated they are a gate block and its up block, so that both halves of every output meet in one
// thread.
constexpr int kBlockRows = 64;
constexpr int kBlockBytes = kBlockRows * kRowBytes;
constexpr int kBlocks = 2;
constexpr int kPanelRows = kBlocks * kBlockRows;

// A slice of a panel's raw sums, by token. Its padding spreads the four rows that a warp writes at once over
// all banks.
constexpr int kRawSliceRows = 16;
constexpr int kRawSlicePitch = kPanelRows + 4;
using RawSlice = float[kRawSliceRows][kRawSlicePitch];
constexpr int kRawSliceBytes = sizeof(RawSlice);

// A stage of quantized weights is one unit or one block of scales deep. FP4 rows make it two units deep.
static_assert(packed::kDepth == 2 * kDepth && kFp8Block == 2 * kDepth);
MOIETY_INLINE constexpr int stage_depth(const GemmSpec& spec) {
  return spec.codes == DType::none ? kDepth : is_paired(spec.input) ? 4 * kDepth : 2 * kDepth;
}

// Whether the weights are dequantized to the type of x.
MOIETY_INLINE constexpr bool decodes(const GemmSpec& spec) {
  return spec.form.is_packed() && !spec.is_block_scaled();
}

// Beside those, and beside transposed FP8, a stage has two sheets of 16-bit token rows, one after the other.
MOIETY_INLINE constexpr int token_sheets(const GemmSpec& spec) {
  return (decodes(spec) && !spec.x_zipped) || spec.transposed ? 2 : 1;
}

// Of four warps, each takes 16 rows of both blocks of a panel. These are the distances between their first
// rows. If the weights are transposed, a warp's two runs are adjacent; see gemm/transposed.cuh.
MOIETY_INLINE constexpr int warp_stride(const GemmSpec& spec) { return spec.transposed ? 32 : 16; }
MOIETY_INLINE constexpr int block_stride(const GemmSpec& spec) { return spec.transposed ? 16 : kBlockRows; }

MOIETY_INLINE constexpr int weight_bytes(const GemmSpec& spec, int rows) {
  return decodes(spec) ? rows / packed::kRows * spec.unit().bytes() : rows * kRowBytes;
}

// The columns of x's Matrix that hold `depth` of K.
MOIETY_INLINE constexpr i32 input_elements(const GemmSpec& spec, i32 depth) {
  return is_paired(spec.input) ? depth / 2 : depth;
}

MOIETY_INLINE constexpr bool has_token_scales(const GemmSpec& spec) {
  return spec.x_scales != ScaleSpan::none && !spec.is_block_scaled();
}
MOIETY_INLINE constexpr bool has_strip_scales(const GemmSpec& spec) {
  return spec.form.arrangement == Arrangement::fp8_blocks && !spec.transposed;
}

// What a stage of transposed weights has instead; see gemm/transposed.cuh.
MOIETY_INLINE constexpr int stage_factors(const GemmSpec& spec, int rows) {
  if (spec.form.arrangement == Arrangement::fp8_blocks) return rows / kFp8StripRows;
  return spec.form.row_factors ? packed::kDepth : 0;
}

// Of one stage; see StageScales.
MOIETY_INLINE constexpr int scale_bytes(const GemmSpec& spec, int rows, int tokens) {
  if (spec.transposed) return stage_factors(spec, rows) * static_cast<int>(sizeof(float));
  if (!has_token_scales(spec) && !has_strip_scales(spec)) return 0;
  return (tokens + rows / kFp8StripRows) * static_cast<int>(sizeof(float));
}

// Of one row of either operand in a stage, if the GEMM is block-scaled.
MOIETY_INLINE constexpr int micro_scale_bytes(const GemmSpec& spec) {
  return spec.is_block_scaled() ? stage_depth(spec) / spec.form.group : 0;
}

// Whether FP8 sums leave the tensor cores after each stage. Scales that change along K leave no choice.
MOIETY_INLINE constexpr bool promotes(const GemmSpec& spec) {
  if (spec.x_zipped) return spec.x_scales == ScaleSpan::block;
  return is_fp8(spec.input) &&
         (!spec.fast_accumulation || spec.x_scales == ScaleSpan::block || has_strip_scales(spec));
}

// Gate and up rows that alternate cannot be parted by a wide copy in every major order. They are loaded as
// they lie, and paired in the epilogue.
MOIETY_INLINE constexpr bool gates_alternate(const GemmSpec& spec) {
  return is_gated(spec.activation) && spec.layout == GateLayout::interleaved;
}

// A panel's output comes in blocks of kBlockRows columns.
MOIETY_INLINE constexpr int output_blocks(const GemmSpec& spec) {
  return is_gated(spec.activation) ? 1 : kBlocks;
}

MOIETY_INLINE constexpr TileShape panels_by_tokens(const GemmSpec& spec, int panels, int tokens) {
  constexpr int kBandTokens = 2560;
  return {tokens, panels * output_blocks(spec) * kBlockRows, kBandTokens / tokens};
}

// The output column, within its tile, to which row `position` of the tile's weights contributes.
MOIETY_INLINE constexpr i32 column_of(const GemmSpec& spec, i32 position) {
  if (!is_gated(spec.activation)) return position;
  return gates_alternate(spec) ? position / 2 : position / kPanelRows * kBlockRows + position % kBlockRows;
}

// The weight row that goes to row `position` of a tile. Past the last column it is a row outside the matrix.
MOIETY_INLINE constexpr i32 weight_row(const GemmSpec& spec, i32 columns, i32 first_column, i32 position) {
  if (!is_gated(spec.activation)) return first_column + position;
  if (gates_alternate(spec)) return 2 * first_column + position;
  const i32 column = first_column + column_of(spec, position);
  if (column >= columns) return 2 * columns;
  const GateRows rows = gate_rows(spec.layout, column, columns);
  return position % kPanelRows < kBlockRows ? rows.gate : rows.up;
}

}  // namespace moiety::operand_tile
