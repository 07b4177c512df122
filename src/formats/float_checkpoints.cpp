// The checkpoints whose codes are FP8 or FP4.
#include "src/formats/checkpoint.h"

namespace moiety::formats {
namespace {

using enum DType;
using scale_layout::kMicroBlock;
using scale_layout::kNvfp4Block;

Quantized from_fp4(const Checkpoint& given, Format format, DType scale_type, i32 block) {
  given.weights.require_type({uint8, int8, e2m1x2});
  given.scales.require_type({scale_type, uint8});
  const Companions read(given.weights, "N, K/2");
  const auto [experts, n, bytes] = read.weights().shape;
  const i32 k = unpacked_extent(given.weights, bytes, 2);
  const Stack scales = read.matrices(given.scales, n, blocks_in(k, block));
  Layout layout{format, experts, n, k, e2m1x2, scale_type, none, 1, block};
  Stack globals{};
  if (format == Format::nvfp4) {
    given.global_scale.require_type({fp32, bf16, fp16});
    globals = read.row_values(given.global_scale, n, true);
    layout.global_rows = globals.shape[1] == 1 ? kWhole : greater(n / greater(globals.shape[1], 1), 1);
    layout.globals_divide = given.global_divides;
  }
  StoredArrays from{read.weights().stored(k), scales.stored(k, 1, block)};
  from[kCodes].type = e2m1x2;
  if (format == Format::nvfp4) from[kGlobals] = globals.stored(1, layout.global_rows);
  return given.mover.make(layout, from);
}

// The blocks that a matrix of FP8 scales stands for.
void infer_fp8_blocks(const Checkpoint& given, const Companions& read, const Stack& scales, Layout& layout) {
  const auto take = [&](Format format, i32 block_rows, i32 block_columns) {
    if (scales.shape[1] != blocks_in(layout.n, block_rows) ||
        scales.shape[2] != blocks_in(layout.k, block_columns))
      return false;
    layout.format = format;
    layout.block_rows = block_rows;
    layout.block_columns = block_columns;
    return true;
  };
  const auto text = [&](i32 block_rows, i32 block_columns) {
    return read.shape_text({blocks_in(layout.n, block_rows), blocks_in(layout.k, block_columns)});
  };
  if (given.block_columns != 0) {
    const i32 rows = greater(given.block_rows, 1);
    const bool micro = layout.scales == e8m0 && rows == 1 && given.block_columns == kMicroBlock;
    if (take(micro ? Format::mxfp8 : Format::fp8_block, rows, given.block_columns)) return;
    read.refuse(given.scales, concat(text(rows, given.block_columns), " for blocks of ", rows, " by ",
                                     given.block_columns));
  }
  if ((layout.scales == e8m0 && take(Format::mxfp8, 1, kMicroBlock)) ||
      take(Format::fp8_block, kFp8Block, kFp8Block) || take(Format::fp8_channel, 1, kWhole) ||
      take(Format::fp8, kWhole, kWhole)) {
    return;
  }
  read.refuse(given.scales,
              concat(text(kFp8Block, kFp8Block), " for blocks of 128 by 128, ", text(1, kWhole),
                     " for rows, ", text(1, kMicroBlock), " of e8m0 for MXFP8, or a block size"));
}

Quantized in_place(const Checkpoint& given, const Layout& layout, const Stack& codes, const Stack& scales) {
  if (layout.experts > 1 && (given.scales.shape.empty() || given.scales.shape[0] != layout.experts)) {
    fail(MOIETY_BAD_VALUE, given.scales.has_shape(), ", which ", layout.experts,
         " experts cannot read in place; expected a scale for each, or a copy");
  }
  for (const auto& [source, stack] : {std::pair(&given.weights, &codes), {&given.scales, &scales}}) {
    if (stack->is_dense()) continue;
    fail(MOIETY_BAD_VALUE, source->has_shape(),
         " and is not contiguous, so it cannot be read in place; expected one that is, or a copy");
  }
  return Quantized::over({layout}, given.mover.place(), {codes.data, scales.data});
}

}  // namespace

Quantized from_fp8(const Checkpoint& given) {
  given.weights.require_type({e4m3, e5m2});
  given.scales.require_type({fp32, bf16, fp16, e8m0, uint8});
  const Companions read(given.weights, "N, K");
  const auto [experts, n, k] = read.weights().shape;
  Layout layout{
      Format::fp8, experts, n, k, given.weights.type, given.scales.type == uint8 ? e8m0 : given.scales.type};
  const bool in_blocks = read.has_matrices(given.scales) || given.block_columns != 0;
  const Stack scales =
      in_blocks ? read.matrices(given.scales, -1, -1) : read.row_values(given.scales, n, true);
  if (in_blocks) {
    infer_fp8_blocks(given, read, scales, layout);
  } else {
    layout.block_rows = scales.shape[1] == 1 ? kWhole : greater(n / greater(scales.shape[1], 1), 1);
    if (layout.block_rows == 1) layout.format = Format::fp8_channel;
  }
  if (given.in_place) return in_place(given, layout, read.weights(), scales);
  return given.mover.make(
      layout, {read.weights().stored(k), scales.stored(k, layout.block_rows, layout.block_columns)});
}

Quantized from_mxfp4(const Checkpoint& given) { return from_fp4(given, Format::mxfp4, e8m0, kMicroBlock); }

Quantized from_nvfp4(const Checkpoint& given) { return from_fp4(given, Format::nvfp4, e4m3, kNvfp4Block); }

}  // namespace moiety::formats
