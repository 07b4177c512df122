// The sums around a backward pass's GEMMs. Each is in FP32 and in a fixed order.
#pragma once

#include "kernels/common/steps/moe.h"
#include "kernels/common/views/groups.h"

namespace moiety {

// out[e] = the sum over the rows r of group e of row_scale[r] * y[gather[r]]. An empty group's is 0.
struct ColumnSumSpec {
  DType input;
  bool vectorized;  // y is Storage::row_major, and `columns` is a multiple of kSumVector

  bool operator==(const ColumnSumSpec&) const = default;
};

constexpr int kSumVector = 8;

MOIETY_INLINE constexpr ColumnSumSpec column_sum_spec(DType input, Storage storage, i32 columns) {
  return {input, storage == Storage::row_major && columns % kSumVector == 0};
}

// A group is summed in pieces of this many rows, side by side, and then its pieces are.
constexpr i32 kPieceRows = 128;

// No two groups' pieces have the same number. Some numbers are left unused.
MOIETY_INLINE constexpr i32 first_piece(i32 group, i32 first_row) { return first_row / kPieceRows + group; }

MOIETY_INLINE constexpr i64 column_sum_scratch_floats(i32 rows, i32 groups, i32 columns) {
  return i64{first_piece(groups, rows)} * columns;
}

// No row outside the groups is read.
struct ColumnSumParams {
  Matrix y;
  const i32* gather;       // may be null
  const float* row_scale;  // likewise
  GroupSource offsets;
  Matrix out;  // [groups, columns]
  DType output;
  i32 rows, groups, columns;  // any may be 0
  float* scratch;             // of column_sum_scratch_floats, 16-byte aligned

  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
  MOIETY_INLINE float* piece(i32 number) const { return scratch + i64{number} * columns; }
};

enum class ColumnSumPass : u8 { pieces, groups };

struct ColumnSumArguments {
  ColumnSumParams params;
  ColumnSumPass pass;
};

// Fewer than other row kernels have under an SM cap, since the rows in flight take more registers.
constexpr int kCappedColumnSumWarps = 16;

// The columns that a warp takes.
MOIETY_INLINE constexpr int column_sum_strip(const ColumnSumSpec& spec, ColumnSumPass pass) {
  return kWarpSize * (spec.vectorized && pass == ColumnSumPass::pieces ? kSumVector : 1);
}

// Finishes GemmParams::row_sums: out[t, j] = the sum of the parts of the row of slot (t, j), plus a dot
// product if the spec has one. A slot with no row gets 0.
struct RowSumSpec {
  DType left, right;  // `none` if there is no dot product
  bool vectorized;    // both are Storage::row_major, and `columns` is a multiple of kSumVector

  MOIETY_INLINE constexpr bool has_dot() const { return left != DType::none; }
  bool operator==(const RowSumSpec&) const = default;
};

// A warp takes one slot's dot product, or else a slot for each lane.
MOIETY_INLINE constexpr i32 row_sum_tasks(const RowSumSpec& spec, i32 slots) {
  return spec.has_dot() ? slots : ceil_div(slots, kWarpSize);
}

struct RowSumParams {
  Matrix parts;    // float32 [rows, part_count]
  i32 part_count;  // may be 0
  // By row, `tokens` are the rows, `top_k` is 1 and `experts` are the groups. Only a dot product by expert
  // reads the rest.
  Slots slots;
  // If this is null the sums are by row, and a row past the last offset counts as none.
  const i32* row_of_slot;
  GroupSource offsets;
  Matrix out;
  DType output;

  // <left[t], right[the slot's expert, or its row]>
  Matrix left, right;
  bool right_by_expert;
  i32 columns;

  MOIETY_INLINE i32 slot_count() const { return slots.tokens * slots.top_k; }
  MOIETY_INLINE Groups grouping() const { return {offsets, slots.experts, slot_count()}; }  // only by row

  // Negative if there is none. `used_rows` matters only by row.
  MOIETY_INLINE i32 row_of(i32 slot, i32 used_rows) const {
    if (row_of_slot == nullptr) return slot < used_rows ? slot : -1;
    return row_of_slot[slot] < slot_count() ? row_of_slot[slot] : -1;
  }

  // Negative if there is none.
  MOIETY_INLINE i32 right_row(i32 slot, i32 row) const {
    return right_by_expert && row >= 0 ? slots.expert(slot / slots.top_k, slot % slots.top_k) : row;
  }

  MOIETY_INLINE void finish(i32 slot, i32 row, float dot) const {
    float sum = 0;
    for (i32 part = 0; row >= 0 && part < part_count; ++part) sum += parts.load(DType::fp32, row, part);
    out.store(output, slot / slots.top_k, slot % slots.top_k, sum + dot);
  }
};

}  // namespace moiety
