// Quantized weights as floats. A task is a run of columns in one row, which a GPU's thread stores at once.
#pragma once

#include "kernels/common/scales.h"

namespace moiety::dequantize {

constexpr i32 kRun = 8;
constexpr int kThreads = 256;

// Nothing is compiled in: one kernel serves every format.
struct Params {
  Experts codes;
  DType codes_type;
  WeightForm form;
  WeightScales scales;
  i32 first_expert;  // of the codes and the scales; it is out's expert 0
  Experts out;       // stacked
  DType output;
  i32 experts, n, k;  // any may be 0
};

struct Run {
  float values[kRun];
};

// Whether runs of these codes lie under one scale, and in aligned words.
MOIETY_INLINE bool has_words(const Params& p, const Matrix& codes) {
  const bool aligned = (reinterpret_cast<u64>(codes.data) | static_cast<u64>(codes.row_stride)) % 4 == 0;
  return p.form.is_packed() || (p.form.is_fp8() && codes.column_stride == 1 && aligned);
}

// For codes that `has_words`. The run starts at a multiple of kRun, and lies inside the matrix.
template <DType kCodes>
MOIETY_INLINE Run decode_words(const Params& p, const Matrix& codes, i32 expert, i32 row, i32 column) {
  const packed::Unit unit{kCodes, p.form};
  const Affine affine = RowScales(p.scales, expert, row).at(unit, codes, row, column);
  Run run;
  if (is_fp8(kCodes) && !p.form.is_packed()) {
    const auto* const words = reinterpret_cast<const u32*>(codes.address(kCodes, row, column));
    MOIETY_UNROLL
    for (int i = 0; i < kRun; ++i) run.values[i] = affine(decode(kCodes, words[i / 4] >> i % 4 * 8 & 255));
    return run;
  }
  const char* const start = packed::unit_at(codes, row, column);
  const auto first = static_cast<int>(static_cast<u32>(column) % packed::kDepth / kRun);
  MOIETY_UNROLL
  for (int i = 0; i < kRun; ++i)
    run.values[i] = affine(decode(kCodes, unit.code_at(start, row % packed::kRows, first * kRun + i)));
  return run;
}

// Any codes, from `column` up to `end`.
MOIETY_INLINE void by_elements(const Params& p, const Matrix& codes, i32 expert, i32 row, i32 column,
                               i32 end) {
  const Matrix out = p.out.matrix(p.output, expert - p.first_expert);
  const RowScales scales(p.scales, expert, row);
  for (; column < end; ++column)
    out.store(p.output, row, column, scales.weight({p.codes_type, p.form}, codes, row, column));
}

}  // namespace moiety::dequantize
