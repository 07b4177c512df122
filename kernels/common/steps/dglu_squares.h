// A gradient's epilogue as a pass of its own, for a layer whose wgrads both run in FP8. It quantizes dz and
// the activations as it works them out, so neither is written in 16 bits and read again.
#pragma once

#include "kernels/common/formats/squares.h"
#include "kernels/common/steps/gemm.h"

namespace moiety::squares {

// The GEMM before it leaves its sums in this type, which has the range of any.
constexpr DType kDgluSums = DType::bf16;

// It goes with the GemmSpec of a gradient whose gates and ups lie in halves. Only that one's epilogue counts.
struct DgluSpec {
  bool writes_dz;    // in 16 bits too
  Scaling straight;  // of dz: `line`, or `absent`
};

// A block takes one square of the sums, whose columns are a multiple of 128.
struct DgluParams {
  GemmParams gemm;  // its x is the sums, and each square is a part of their rows' sums
  Image straight_dz, turned_dz, turned_activations;
};

// Each thread has a patch of the sums, of the gates and of the ups. The first is in place of Shared::lines.
constexpr int kDgluPatches = 3;
constexpr int kDgluSharedBytes = sizeof(Shared::peaks) + kDgluPatches * kPatch * kThreads * kVectorBytes;

}  // namespace moiety::squares
