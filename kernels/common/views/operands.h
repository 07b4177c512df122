// Views of memory that kernels take. Strides count elements and may be zero or negative.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety {

struct Matrix {
  void* data;
  i64 row_stride, column_stride;

  MOIETY_INLINE i64 index(i64 row, i64 column) const { return row * row_stride + column * column_stride; }
  MOIETY_INLINE float load(DType type, i64 row, i64 column) const {
    return load_float(type, data, index(row, column));
  }
  MOIETY_INLINE void store(DType type, i64 row, i64 column, float value) const {
    store_float(type, data, index(row, column), value);
  }
  MOIETY_INLINE char* address(DType type, i64 row, i64 column) const {
    return static_cast<char*>(data) + index(row, column) * bytes_of(type);
  }
};

struct Vector {
  const void* data;
  i64 stride;

  MOIETY_INLINE float load(DType type, i64 index) const { return load_float(type, data, index * stride); }
};

// Indices carry their type, int32 or int64: they are read too rarely to be worth a kernel for each.
struct IndexMatrix {
  const void* data;
  i64 row_stride, column_stride;
  DType type;

  MOIETY_INLINE i64 operator()(i64 row, i64 column) const {
    return load_integer(type, data, row * row_stride + column * column_stride);
  }
};

struct IndexVector {
  const void* data;
  i64 stride;
  DType type;

  MOIETY_INLINE i64 operator[](i64 index) const { return load_integer(type, data, index * stride); }
};

// One [N,K] matrix for each expert: evenly spaced from `first`, or listed in `table`.
struct Experts {
  Matrix first;         // with a table: the entry at the lowest address
  i64 expert_stride;    // unused with a table
  const Matrix* table;  // in the memory of the device that computes; null for stacked weights

  MOIETY_INLINE Matrix matrix(DType type, i32 expert) const {
    return table != nullptr ? table[expert] : stacked(type, expert);
  }

  // For weights that have no table, as packed ones never do.
  MOIETY_INLINE Matrix stacked(DType type, i32 expert) const {
    void* data = static_cast<char*>(first.data) + expert * expert_stride * bytes_of(type);
    return {data, first.row_stride, first.column_stride};
  }
};

// What 16-byte accesses can rely on: in the two major orders every row (column) is contiguous and starts on
// a 16-byte boundary, a positive distance after the one before. Its length is arbitrary.
enum class Storage : u8 { row_major, column_major, strided };

}  // namespace moiety
