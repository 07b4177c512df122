// Moves a block's part of a row between a matrix and contiguous FP32.
#pragma once

#include "kernels/common/steps/epilogue.h"
#include "src/cpu/block.h"
#include "src/cpu/dispatch.h"

namespace moiety::cpu::MOIETY_ISA::epilogue {

// A value for each column's gate row and up row.
struct Pairs {
  float values[2 * kMaxBlockWidth];

  static constexpr GateRows rows_of(i32 column) { return {column, kMaxBlockWidth + column}; }
  void set(i32 column, float gate, float up) {
    values[rows_of(column).gate] = gate;
    values[rows_of(column).up] = up;
  }
};

// If `gated`, the matrix has a gate and an up for each of the block's columns, and they are staged as Pairs.
struct StagedColumns {
  const Block& block;
  bool gated = false;
  GateLayout layout = {};

  void load(DType type, const Matrix& from, i32 row, float* staged) const {
    with_float_type(type, [&]<DType kType>() {
      for_each_run(kType, from, row, [&](Matrix run, i32 first, i32 count) {
        float* __restrict const to = staged + first;
        for (i32 i = 0; i < count; ++i) to[i] = run.load(kType, 0, i);
      });
    });
  }

  void store(DType type, const Matrix& to, i32 row, const float* staged) const {
    with_float_type(type, [&]<DType kType>() {
      for_each_run(kType, to, row, [&](Matrix run, i32 first, i32 count) {
        const float* __restrict const from = staged + first;
        for (i32 i = 0; i < count; ++i) run.store(kType, 0, i, from[i]);
      });
    });
  }

  // Calls `visit(run, first staged, count)` for runs that are evenly spaced in the matrix.
  template <class Visit>
  MOIETY_INLINE void for_each_run(DType type, const Matrix& matrix, i32 row, const Visit& visit) const {
    const i32 length = gated && layout == GateLayout::interleaved32 ? 32 : block.columns;
    const i64 stride = matrix.column_stride * (gated && layout == GateLayout::interleaved ? 2 : 1);
    for (i32 first = 0; first < block.columns; first += length) {
      const i32 column = block.first_column + first;
      const i32 count = lesser(length, block.columns - first);
      const GateRows at = gated ? gate_rows(layout, column, block.params.columns) : GateRows{column, column};
      visit({matrix.address(type, row, at.gate), 0, stride}, Pairs::rows_of(first).gate, count);
      if (gated) visit({matrix.address(type, row, at.up), 0, stride}, Pairs::rows_of(first).up, count);
    }
  }
};

}  // namespace moiety::cpu::MOIETY_ISA::epilogue
