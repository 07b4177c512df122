#pragma once

#include "kernels/common/views/operands.h"
#include "kernels/ptx/async_copy.cuh"

namespace moiety {

// A thread's way down one column of a matrix. A step takes two instructions, where finding a row takes seven.
template <DType kType, int kStepRows>
class RowCursor {
 public:
  MOIETY_DEVICE RowCursor(const Matrix& matrix, i32 row, i32 column)
      : at_(matrix.address(kType, row, column)), step_(kStepRows * matrix.row_stride * bytes_of(kType)) {}

  // Of a row-major matrix, so many columns further.
  MOIETY_DEVICE void* at(i32 columns = 0) const {
    return const_cast<char*>(at_) + i64{columns} * bytes_of(kType);
  }
  MOIETY_DEVICE void advance() { ptx::advance(at_, step_); }

 private:
  const char* at_;
  i64 step_;
};

}  // namespace moiety
