#pragma once

#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/moe.h"

namespace moiety {

// Whose weights have a ColumnOrder, in one of a layer's GEMMs.
struct Sorted {
  bool routed, shared;

  MOIETY_INLINE constexpr bool any() const { return routed || shared; }
};

// One GEMM of a layer that is not sorted. Row s of the matrix between the two belongs to slot s.
//
//   up, if the spec gathers:  routed.out[s] = activation(weight * x[token of s] @ w[e].T + bias[e])
//   down, otherwise:          out[t] = the sum over t's slots of weight * (x[s] @ w[e].T + bias[e])
//
// A shared expert is one more slot of every token. It has a GEMM of its own, whose row t is token t's.
struct SmallBatchParams {
  // The routed experts', and the shared one's. Their gather, offsets and rows are unused. A down GEMM writes
  // their `out` only if it is batch-invariant, and then as scratch.
  GemmParams gemms[2];
  Slots slots;
  bool weighted;      // if not, the slots' weights count as 1
  RouteParams route;  // if it was planned, the up GEMM routes, and writes the ids and weights of `slots`
  GateParams gate;    // the up GEMM writes the factors, and the down GEMM weights by them
  Matrix out;
  ColumnOrder down_orders[2];  // in which the up GEMM stores the activations, if it was planned to
};

}  // namespace moiety
