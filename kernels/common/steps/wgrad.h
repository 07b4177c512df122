// The gradient of a grouped GEMM's weights: out[e] = dy[rows of e].T @ x[rows of e], summed in FP32.
#pragma once

#include "kernels/common/views/groups.h"

namespace moiety {

// The operand whose row r is its row `gather[r]`.
enum class Gathered : u8 { neither, dy, x };

struct WgradSpec {
  DType input;  // of dy and of x
  DType output;
  Gathered gathered;
  bool accumulate;  // add to out. Otherwise an empty group's gradient is 0
  Storage dy_storage, x_storage, out_storage;

  bool operator==(const WgradSpec&) const = default;
};

// No row outside the groups is read, of either operand or of `gather`.
struct WgradParams {
  Matrix dy, x;  // [rows, n] and [rows, k]
  const i32* gather;
  GroupSource offsets;
  Experts out;             // [groups, n, k]
  i32 rows, groups, n, k;  // any may be 0
  void* scratch;           // of WgradStep::scratch_bytes, aligned as a workspace is

  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
};

}  // namespace moiety
