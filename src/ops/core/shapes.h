// Shape rules that the checks and the operations share.
#pragma once

#include "kernels/common/activations/activation.h"
#include "kernels/common/views/operands.h"

namespace moiety::ops {

constexpr i32 output_columns(Activation kind, i32 weight_rows) {
  return is_gated(kind) ? weight_rows / 2 : weight_rows;
}

// The least stride, in elements, at which rows of this length start on multiples of `alignment` bytes.
constexpr i64 padded_stride(DType type, i64 columns, int alignment) {
  const i64 bytes = bytes_of(type);
  return round_up<i64>(greater<i64>(columns, 1) * bytes, alignment) / bytes;
}

// Storage::row_major rows in a workspace.
constexpr Matrix aligned_rows(void* data, DType type, i32 columns) {
  return {data, padded_stride(type, columns, kVectorBytes), 1};
}

constexpr size_t aligned_elements(DType type, i32 rows, i32 columns) {
  return rows * padded_stride(type, columns, kVectorBytes);
}

}  // namespace moiety::ops
