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

// Such a layer's adapters are a step between its GEMMs, which takes each slot by itself.
//
// With an adapter, the up GEMM leaves its routed `preactivation` unfinished, in float32. This step adds the
// adapter's product, and writes the activations to that GEMM's `out`. From those it works out the down
// adapter's product, which the down GEMM adds as its float32 `row_bias`.
struct SlotLoraSpec {
  LoraSpec up_a, up_b, down_a, down_b;  // of the products with each factor
};

struct SlotLoraParams {
  GemmParams up;
  Slots slots;
  bool weight_on_input;
  LoraParams up_a, up_b, down_a, down_b;  // their rows are the tokens, and they have no room for shrunk ones
  Matrix products;  // float32, by slot: first the up adapter's, and then the down adapter's in their place
};

}  // namespace moiety
