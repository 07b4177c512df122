// Quantizing weights, as passes of independent tasks. Every back end runs the same
// tasks, so they all give the same codes and scales.
#pragma once

#include "kernels/common/formats/scales.h"

namespace moiety::conversion {

enum class Pass : u8 {
  measure,        // the largest magnitude of each row
  choose_scales,  // each block's scale and zero point; the global scales must be set
  encode,
};

constexpr i32 kSegment = 32;  // the columns that one task encodes

constexpr int kThreads = 256;

struct Params {
  Pass pass;
  DType type;
  Experts values;  // stacked
  i32 experts, n, k;
  Grid codes;
  WeightScales scales;
  u32* peaks;  // [experts, n]: as bits, in whose order NaN is largest

  // There are `experts * task_rows() * task_columns()` tasks.
  MOIETY_INLINE i32 task_rows() const { return pass == Pass::choose_scales ? scales.scales.rows : n; }
  MOIETY_INLINE i32 task_columns() const {
    if (pass == Pass::measure) return 1;
    return pass == Pass::choose_scales ? scales.scales.columns : ceil_div(k, kSegment);
  }
  MOIETY_INLINE i64 tasks() const { return i64{experts} * task_rows() * task_columns(); }
};

struct Task {
  i32 expert, row, column;
};

MOIETY_INLINE void measure(const Params& p, Task task) {
  const Matrix values = p.values.matrix(p.type, task.expert);
  u32 peak = 0;
  for (i32 column = 0; column < p.k; ++column)
    peak = greater(peak, bits_of(values.load(p.type, task.row, column)) & ~kFloatSign);
  p.peaks[i64{task.expert} * p.n + task.row] = peak;
}

// It always includes 0.
struct Interval {
  float low = 0, high = 0;
};

MOIETY_INLINE Interval interval_of_block(const Params& p, Task block) {
  const Grid& grid = p.scales.scales;
  const Matrix values = p.values.matrix(p.type, block.expert);
  const i32 first_row = block.row * grid.block_rows;
  const i32 first_column = block.column * grid.block_columns;
  Interval interval;
  for (i32 row = 0; row < lesser(grid.block_rows, p.n - first_row); ++row) {
    for (i32 column = 0; column < lesser(grid.block_columns, p.k - first_column); ++column) {
      const float value = values.load(p.type, first_row + row, first_column + column);
      interval = {lesser(interval.low, value), greater(interval.high, value)};
    }
  }
  return interval;
}

// Stores the positive scale nearest to `wanted`, or the next one up if `steps` of the nearest would fall
// short by over a quarter of a step. Only a 16-bit scale can. Returns what it stored.
MOIETY_INLINE float store_scale(const Grid& grid, i64 index, float wanted, float steps) {
  wanted = greater(wanted, kSmallestNormal);
  store_float(grid.type, grid.data, index, wanted);
  if (wanted / load_float(grid.type, grid.data, index) > 1 + 0.25F / steps)
    ++static_cast<u16*>(grid.data)[index];
  return load_float(grid.type, grid.data, index);
}

MOIETY_INLINE void choose_scale(const Params& p, Task block) {
  const auto& [grid, zeros, globals, groups, globals_divide, bounds] = p.scales;
  const i64 index = (i64{block.expert} * grid.rows + block.row) * grid.columns + block.column;
  const auto [low, high] = interval_of_block(p, block);
  const float peak = greater(high, -low);
  const float largest = largest_of(p.codes.type);
  if (grid.type == DType::e8m0) {
    static_cast<u8*>(grid.data)[index] = microscale_for(p.codes.type, bits_of(peak));
  } else if (grid.type == DType::e4m3) {
    const float global =
        static_cast<const float*>(globals.data)[globals.start_of(block.expert, block.row * grid.block_rows)];
    const float wanted = globals_divide ? peak / largest * global : peak / largest / global;
    static_cast<u8*>(grid.data)[index] = greater(encode(DType::e4m3, wanted), 1U);
  } else if (zeros.present()) {
    const float steps = 2 * largest + 1;
    const float scale = store_scale(grid, index, high / steps - low / steps, steps);
    static_cast<short*>(zeros.data)[index] = static_cast<short>(nearest_integer(-low / scale - largest - 1));
  } else {
    store_scale(grid, index, peak / largest, largest);
  }
}

// A segment holds whole bytes, so no two tasks share one.
MOIETY_INLINE void encode_segment(const Params& p, Task task) {
  const Matrix values = p.values.matrix(p.type, task.expert);
  u8* const codes = static_cast<u8*>(p.codes.data) + p.codes.start_of(task.expert, task.row);
  const DType type = p.codes.type;
  const i32 first = task.column * kSegment;
  RowScales(p.scales, task.expert, task.row)
      .for_each_run(first, lesser(first + kSegment, p.k), [&](i32 from, i32 to, Affine affine) {
        for (i32 column = from; column < to; ++column) {
          const u32 code =
              encode(type, values.load(p.type, task.row, column) / affine.scale + affine.zero_point);
          u8& byte = codes[is_paired(type) ? column / 2 : column];
          byte = is_paired(type) && column % 2 == 1 ? byte | code << 4 : code;
        }
      });
}

MOIETY_INLINE void run(const Params& p, Task task) {
  switch (p.pass) {
    case Pass::measure: return measure(p, task);
    case Pass::choose_scales: return choose_scale(p, task);
    default: return encode_segment(p, task);
  }
}

}  // namespace moiety::conversion
