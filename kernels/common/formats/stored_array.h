// One array of quantized weights (codes, scales, zeros or groups) as some checkpoint or kernel stores it.
#pragma once

#include "kernels/common/formats/scales.h"

namespace moiety {

enum class Encoding : u8 {
  zeros,     // nothing is stored, and every element is 0
  runs,      // nothing is stored, and every element is its column divided by the column stride
  elements,  // one at each address, or two of a paired type
  // Integers in int32 words, from the low bits up, with half their range added.
  words_of_columns,
  words_of_rows,
  words_of_awq_rows,  // the even ones of a word's eight rows come first
  units,              // see weight_form.h
};

struct StoredArray {
  char* data;
  char* const* table;                            // each expert's address, in place of `data` and a stride
  i64 expert_stride, row_stride, column_stride;  // in bytes
  Encoding encoding;
  DType type;                             // `none` if absent
  i32 columns;                            // of the weights; or if `indexed`, its own
  i32 block_rows = 1, block_columns = 1;  // of the weights, under one element
  i32 group_size = 1;        // from one group to the next; a unit repeats the scale of a larger one
  bool indexed;              // its columns are not runs of the weights' columns
  u8 bits;                   // words: of one integer
  u32 added;                 // words: to each, as a whole
  packed::Unit unit;         // units
  i32 offset;                // units: of the scales or the zeros, or 0 for the codes
  ColumnOrder order;         // units: if it is present, `columns` counts its places
  char* const* order_table;  // like `table`

  static MOIETY_INLINE StoredArray dense(const Grid& grid, i32 k) {
    const i64 bytes = bytes_of(grid.type);
    return {.data = static_cast<char*>(grid.data),
            .expert_stride = bytes * grid.columns * grid.rows,
            .row_stride = bytes * grid.columns,
            .column_stride = bytes,
            .encoding = grid.present() ? Encoding::elements : Encoding::zeros,
            .type = grid.type,
            .columns = k,
            .block_rows = greater(grid.block_rows, 1),
            .block_columns = is_paired(grid.type) ? 1 : greater(grid.block_columns, 1)};
  }

  // `offset` and `type` say which of a unit's arrays it is.
  static MOIETY_INLINE StoredArray in_units(const Experts& units, packed::Unit unit, i32 k, i32 offset,
                                            DType type) {
    return {.data = static_cast<char*>(units.first.data),
            .expert_stride = units.expert_stride,
            .row_stride = units.first.row_stride,
            .column_stride = units.first.column_stride,
            .encoding = Encoding::units,
            .type = type,
            .columns = k,
            .block_columns = offset == 0 ? 1 : unit.form.group,
            .unit = unit,
            .offset = offset};
  }

  // Which of its word's nibbles holds a row.
  static MOIETY_INLINE i32 awq_place(i32 row) { return row % 8 / 2 + row % 2 * 4; }

  MOIETY_INLINE bool present() const { return type != DType::none; }

  MOIETY_INLINE Matrix of_expert(i32 expert) const {
    return {table != nullptr ? table[expert] : data + expert * expert_stride, row_stride, column_stride};
  }

  // With only that expert.
  MOIETY_INLINE ColumnOrder order_of(i32 expert) const {
    ColumnOrder own = order;
    own.data = order_table != nullptr ? reinterpret_cast<ColumnOrder::Entry*>(order_table[expert])
                                      : order.column_of_place(expert);
    return own;
  }

  // Below, rows and columns count its own elements, and `matrix` is an expert's.

  // Of a scale or a zero in a unit, or of an element that is not paired.
  MOIETY_INLINE char* address(const Matrix& matrix, i32 row, i32 column) const {
    if (encoding != Encoding::units) return matrix.address(DType::uint8, row, column);
    const i32 first = column * block_columns;
    const i32 index = unit.index_of(row % packed::kRows, first % packed::kDepth / block_columns);
    return packed::unit_at(matrix, row, first) + offset + i64{index} * bytes_of(type);
  }

  MOIETY_INLINE u32 word(const Matrix& matrix, i32 row, i32 column) const {
    return *reinterpret_cast<const u32*>(matrix.address(DType::uint8, row, column)) + added;
  }

  // An integer's value, or a float's bits. Of a code of 4 bits, only those are defined.
  MOIETY_INLINE i64 read(const Matrix& matrix, i32 row, i32 column) const {
    const int shift = bits == 4 ? 3 : 2;  // from an integer to its word
    const auto in_word = [&](u32 whole, i32 place) {
      return static_cast<i32>(whole >> place * bits % 32 & ((1U << bits) - 1)) - (1 << (bits - 1));
    };
    switch (encoding) {
      case Encoding::zeros: return 0;
      case Encoding::runs: return column / static_cast<i32>(column_stride);
      case Encoding::words_of_columns: return in_word(word(matrix, row, column >> shift), column % 8);
      case Encoding::words_of_rows: return in_word(word(matrix, row >> shift, column), row % 8);
      case Encoding::words_of_awq_rows: return in_word(word(matrix, row >> shift, column), awq_place(row));
      case Encoding::units:
        if (offset != 0) break;
        return unit.code_at(packed::unit_at(matrix, row, column), row % packed::kRows,
                            column % packed::kDepth);
      case Encoding::elements:
        if (!is_paired(type)) break;
        return static_cast<u8>(*address(matrix, row, column / 2)) >> column % 2 * 4;
    }
    const void* const at = address(matrix, row, column);
    switch (bytes_of(type)) {
      case 1: return type == DType::int8 ? *static_cast<const signed char*>(at) : *static_cast<const u8*>(at);
      case 2: return *static_cast<const short*>(at);
      default: return load_integer(type, at, 0);
    }
  }
};

}  // namespace moiety
