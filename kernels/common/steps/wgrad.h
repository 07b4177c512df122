// The gradient of a grouped GEMM's weights: out[e] = dy[rows of e].T @ x[rows of e], summed in FP32.
#pragma once

#include "kernels/common/formats/scales.h"
#include "kernels/common/views/groups.h"

namespace moiety {

// The operand whose row r is its row `gather[r]`.
enum class Gathered : u8 { neither, dy, x };

struct WgradSpec {
  DType input;  // of dy, and of x unless that has codes of its own
  DType output;
  Gathered gathered;
  bool accumulate;  // add to out. Otherwise an empty group's gradient is 0
  Storage dy_storage, x_storage, out_storage;
  // If it is set, both operands are FP8, with e8m0 scales that run down their columns. Neither is gathered.
  DType x_codes = DType::none;
  // Or both are e4m3, as the turned images of formats/squares.h: dy with a scale for each line, and x with
  // one for each square. The kernels then find no strides in the parameters, since all four arrays are dense.
  bool in_bands = false;

  MOIETY_INLINE constexpr bool is_block_scaled() const { return x_codes != DType::none; }
  MOIETY_INLINE constexpr bool is_quantized() const { return is_block_scaled() || in_bands; }
  bool operator==(const WgradSpec&) const = default;
};

// No row outside the groups is read, of either operand or of `gather`.
struct WgradParams {
  Matrix dy, x;  // [rows, n] and [rows, k]
  const i32* gather;
  GroupSource offsets;
  Experts out;                      // [groups, n, k]
  i32 rows, groups, n, k;           // any may be 0
  void* scratch;                    // of WgradStep::scratch_bytes, aligned as a workspace is
  InputScales dy_scales, x_scales;  // see plain_rows::Params
  bool swizzled;

  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
};

}  // namespace moiety
