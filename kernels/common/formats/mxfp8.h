// Quantizing grouped rows to MXFP8. Each group is cut into bands of 128 rows, since a band's scales are whole
// tiles of the swizzled layout whichever way its blocks run.
#pragma once

#include "kernels/common/formats/scales.h"
#include "kernels/common/views/band.h"

namespace moiety::mxfp8 {

using namespace scale_layout;
static_assert(kBandRows == kTileRows);

struct Spec {
  DType input;
  bool columnwise;  // blocks run down the columns, and start anew in each group
  bool swizzled;
  bool vectorized;  // row-wise, with x and values Storage::row_major and whole blocks

  bool operator==(const Spec&) const = default;
};

struct Params {
  Matrix x;
  GroupSource offsets;  // if its data is null, all rows are one group
  Matrix values;
  u8* scales;
  i32 rows, columns, groups;

  MOIETY_INLINE Groups grouping() const { return {offsets, offsets.data == nullptr ? 0 : groups, rows}; }
  // The rows past the last offset become zeros, and so do the scales of a spare band.
  MOIETY_INLINE i32 bands() const { return most_bands(rows, grouping().count); }
};

// A band's scales, padding included. Each is a task.
MOIETY_INLINE constexpr i64 band_bytes(const Spec& spec, i32 columns) {
  return Shape::of(kTileRows, columns, kMicroBlock, spec.columnwise).padded_bytes();
}

// A task's values: up to 32 from here, along the row or down the column.
struct Block {
  i32 row, column, length;
  bool zeros;  // it lies past the last offset
  u8* scale;   // null if the layout has no padding here
};

// The indices are those of the band's plain scales.
MOIETY_INLINE Block block_at(const Spec& spec, const Params& p, const Band& band, i32 outer_index,
                             i32 inner_index) {
  const Shape shape = Shape::of(band.count * kTileRows, p.columns, kMicroBlock, spec.columnwise);
  const i32 row = spec.columnwise ? outer_index * kMicroBlock : outer_index;
  const i32 column = spec.columnwise ? inner_index : inner_index * kMicroBlock;
  const bool inside = row < band.rows && column < p.columns;
  Block block{band.first_row + row, column,
              inside ? lesser(spec.columnwise ? band.rows - row : p.columns - column, kMicroBlock) : 0,
              band.group >= p.groups};
  if (!spec.swizzled && !spec.columnwise) {
    block.scale = inside ? p.scales + i64{block.row} * shape.blocks + inner_index : nullptr;
    return block;
  }
  const i32 earlier = band.number - band.first;
  const i32 scale_row = spec.columnwise ? inner_index : earlier * kTileRows + outer_index;
  const i32 scale_block = spec.columnwise ? earlier * kTileBlocks + outer_index : inner_index;
  block.scale = p.scales + band.first * band_bytes(spec, p.columns) +
                (spec.swizzled ? shape.swizzled_index(scale_row, scale_block)
                               : shape.plain_index(scale_row, scale_block, true));
  return block;
}

MOIETY_INLINE Block block_of(const Spec& spec, const Params& p, const Band& band, u32 task) {
  const Shape shape = Shape::of(kTileRows, p.columns, kMicroBlock, spec.columnwise);
  const u32 inner = spec.columnwise ? shape.padded_rows() : shape.padded_blocks();
  return block_at(spec, p, band, static_cast<i32>(task / inner), static_cast<i32>(task % inner));
}

// Scales the values into the range of e4m3, and returns the scale's code.
MOIETY_INLINE u8 normalize(float (&values)[kMicroBlock]) {
  u32 peak = 0;
  for (const float value : values) peak = greater(peak, bits_of(value) & ~kFloatSign);
  const u32 code = microscale_for(DType::e4m3, peak);
  for (float& value : values) value *= reciprocal_of(code);
  return static_cast<u8>(code);
}

MOIETY_INLINE void quantize(const Spec& spec, const Params& p, const Block& block) {
  const i32 down = spec.columnwise ? 1 : 0;
  float values[kMicroBlock];
  MOIETY_UNROLL
  for (i32 i = 0; i < kMicroBlock; ++i) {
    const bool read = i < block.length && !block.zeros;
    values[i] = read ? p.x.load(spec.input, block.row + i * down, block.column + i * (1 - down)) : 0;
  }
  const u8 scale = normalize(values);
  if (block.scale != nullptr) *block.scale = scale;
  MOIETY_UNROLL
  for (i32 i = 0; i < kMicroBlock; ++i) {
    if (i >= block.length) break;
    static_cast<u8*>(p.values.data)[p.values.index(block.row + i * down, block.column + i * (1 - down))] =
        encode(DType::e4m3, values[i]);
  }
}

// A GPU's block makes one tile of scales, with a thread for each square patch of its values.
constexpr int kPatch = 8;
constexpr int kPatches = kTileRows / kPatch;  // each way
constexpr int kThreads = kPatches * kPatches;

// The last index is a line: a row, or column-wise a column.
struct alignas(kVectorBytes) Shared {
  static constexpr int kPitch = kTileRows + 4;  // adjacent patches store to different banks

  u32 peaks[kPatches][kPitch];
  float reciprocals[kTileBlocks][kPitch];
};

}  // namespace moiety::mxfp8
