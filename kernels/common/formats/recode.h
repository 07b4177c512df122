// Rewrites the rows of x in the form that the tensor cores take for its weights.  The CPU only rounds.
#pragma once

#include "kernels/common/formats/scales.h"

namespace moiety::recode {

//   16-bit to e4m3     quantizes, by the largest magnitude of each block or row, or by a given scale
//   FP8 to the same    keeps the codes, and makes their scales float32
//   narrow to 16-bit   multiplies the codes by their scales
//   float to the same  rounds to the values that quantizing by a given scale would give
struct Spec {
  DType input, output;
  ScaleSpan span;   // of the scales written; `none` for a float output
  bool vectorized;  // x is Storage::row_major, and a row is a multiple of kLength

  MOIETY_INLINE constexpr bool quantizes() const { return !is_narrow(input) && is_narrow(output); }
  MOIETY_INLINE constexpr bool rounds() const { return !is_narrow(input) && !is_narrow(output); }
  bool operator==(const Spec&) const = default;
};

struct Params {
  Matrix x;
  InputScales x_scales;  // of a float x: a static one, if present
  GroupSource offsets;   // only for swizzled scales, as is `groups`
  Matrix out;            // Storage::row_major, with rows padded to kLength
  Matrix out_scales;
  i32 rows, columns, groups;
  const i32* used_rows;  // if not null, at most `rows`; the rest are neither read nor written

  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
};

MOIETY_INLINE float rounded(float value, float scale) {
  return decode(DType::e4m3, encode(DType::e4m3, value * (1 / scale))) * scale;
}

constexpr int kLength = 16;  // the adjacent columns of one lane
constexpr int kSegment = kLength * kWarpSize;

// A warp takes a segment of a row, or the whole row if it must find its largest magnitude.
MOIETY_INLINE constexpr i32 tasks_per_row(const Spec& spec, i32 columns) {
  return spec.quantizes() && spec.span == ScaleSpan::row ? 1 : ceil_div(columns, kSegment);
}

}  // namespace moiety::recode
