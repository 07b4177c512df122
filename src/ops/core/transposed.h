// Views of the same memory with rows and columns exchanged.
#pragma once

#include "kernels/common/views/operands.h"

namespace moiety::ops {

constexpr Storage transposed(Storage storage) {
  if (storage == Storage::strided) return storage;
  return storage == Storage::row_major ? Storage::column_major : Storage::row_major;
}

constexpr Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride};
}

}  // namespace moiety::ops
