// The contract between the GEMM's scheduler and its kernels, one for each instruction set.
#pragma once

#include "kernels/common/steps/gemm.h"

namespace moiety::cpu {

constexpr i32 kCacheLine = 64;
// A block starts at a multiple of this many columns, and kernels may compute a span's sums up to the next
// one.
constexpr i32 kColumnGranule = 64;
// The columns behind each part of a gradient's row sums.
constexpr i32 kRowSumColumns = kColumnGranule;
// The most weight rows in a block.
constexpr i32 kMaxBlockWidth = 1024;
// A spare cache line after each row of sums keeps the rows out of each other's cache sets.
constexpr i32 kSumsPadding = kCacheLine / sizeof(float);

// One thread's working memory.
struct alignas(kCacheLine) Scratch {
  static constexpr i32 kSums = 72 * 1024;
  static constexpr i32 kOperand = 128 * 1024;

  float sums[kSums];
  float x[kOperand];  // x and w as the kernel has packed them
  float w[kOperand];
};

// The size, a multiple of `granule`, that cuts `total` into the fewest and most even parts of at most
// `limit`.
MOIETY_INLINE constexpr i32 even_share(i32 total, i32 limit, i32 granule) {
  return round_up(ceil_div<i64>(total, ceil_div(total, limit)), i64{granule});
}

// A range of k, or of any other axis.
struct Range {
  i32 first, depth;
};

// Consecutive weight rows, and where their sums start in a row of the block's.
struct Span {
  i32 first, count, position;
};

// Some rows of one group by some output columns: what a thread computes at a time.
struct Block {
  const GemmSpec& spec;
  const GemmParams& params;
  i32 expert;
  Matrix w;
  i32 first_row, rows;
  i32 first_column, columns;
  // The weight rows behind the columns. The second span is empty unless gate and up rows lie apart.
  Span spans[2];
  Scratch& scratch;
  i32 sums_stride;

  MOIETY_INLINE i32 x_row(i32 row) const {
    return spec.gather ? params.gather[first_row + row] : first_row + row;
  }
  MOIETY_INLINE const char* x_address(i32 row, i32 k) const {
    return params.x.address(spec.input, x_row(row), k);
  }
  MOIETY_INLINE float* sums(i32 row) const { return scratch.sums + i64{row} * sums_stride; }
  // Whether neighbouring weight rows, rather than neighbouring k, are neighbours in memory.
  MOIETY_INLINE bool column_major() const { return w.row_stride == 1 && w.column_stride != 1; }
};

// The order in which a kernel adds an element's products depends on k and the weights' strides alone. So the
// bits are the same however the scheduler cuts the blocks, and whichever rows share them.
struct Kernel {
  // Adds x @ w.T to the block's sums.
  void (*multiply)(const Block& block);
  // Writes the block's outputs from its sums.
  void (*finish)(const Block& block);
  i32 block_rows;   // the most it takes
  i32 row_granule;  // it works best on a multiple of this many rows, and may compute sums up to the next one
  i32 block_width;  // the weight rows that suit a block of `block_rows`
};

consteval bool fits_scratch(const Kernel& kernel) {
  return kernel.block_rows * (kernel.block_width + kSumsPadding) <= Scratch::kSums;
}

extern const Kernel kGenericKernel, kAvx2Kernel, kAvx512Kernel, kAvx512Bf16Kernel, kAmxKernel;

}  // namespace moiety::cpu
