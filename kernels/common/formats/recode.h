// Rewrites the rows of x in the form that the tensor cores take for its weights.  The CPU only rounds.
#pragma once

#include "kernels/common/formats/scales.h"

namespace moiety::recode {

//   16-bit to e4m3     quantizes, by the largest magnitude of each block or row, or by a given scale
//   FP8 to the same    keeps the codes, and makes their scales float32
//   narrow to 16-bit   multiplies the codes by their scales
//   float to the same  rounds to the values that quantizing by a given scale would give
//
// With the span `micro` the result is MXFP8, MXFP4 or NVFP4:
//   16-bit to narrow    quantizes, by the largest magnitude of each block. NVFP4 gets a factor for each row
//   too narrow to the same  keeps the codes, and lays their scales out as block-scaled MMA reads them
struct Spec {
  DType input, output;
  ScaleSpan span;    // of the scales written; `none` for a float output
  bool vectorized;   // x is Storage::row_major, and a row is a multiple of kLength
  DType scales;      // micro: e8m0 or e4m3
  bool scales_only;  // micro: the codes are read where they lie
  bool zips;         // an FP8 output's columns; see packed::zipped_column

  MOIETY_INLINE constexpr bool is_micro() const { return span == ScaleSpan::micro; }
  MOIETY_INLINE constexpr DType scale_type() const { return is_micro() ? scales : DType::fp32; }
  MOIETY_INLINE constexpr bool has_factors() const { return quantizes() && scales == DType::e4m3; }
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
  float* out_factors;    // if the spec has them

  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
};

MOIETY_INLINE float rounded(float value, float scale) {
  return decode(DType::e4m3, encode(DType::e4m3, value * (1 / scale))) * scale;
}

constexpr int kLength = 16;  // the adjacent columns of one lane
constexpr int kSegment = kLength * kWarpSize;

// A warp takes a segment of a row, or the whole row if it must find its largest magnitude.
MOIETY_INLINE constexpr i32 tasks_per_row(const Spec& spec, i32 columns) {
  return (spec.quantizes() && spec.span == ScaleSpan::row) || spec.has_factors()
             ? 1
             : ceil_div(columns, kSegment);
}

}  // namespace moiety::recode
