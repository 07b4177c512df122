#pragma once

#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/moe.h"

namespace moiety {

// One GEMM of a layer that is not sorted. Row s of the matrix between the two belongs to slot s.
//
//   up, if the spec gathers:  out[s] = activation(weight * x[token of s] @ w[e].T + bias[e])
//   down, otherwise:          out[t] = addend[t] + sum over t's slots of weight * (x[s] @ w[e].T + bias[e])
struct SmallBatchParams {
  GemmParams gemm;  // its gather, offsets and rows are unused
  Slots slots;
  Matrix addend;
  DType addend_type;
};

}  // namespace moiety
