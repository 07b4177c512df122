// The checks of an FP8 copy of 16-bit weights: where it is made, and where a projection brings it.
#pragma once

#include "moiety/training.h"
#include "src/api/check.h"
#include "src/ops/quant/fp8_copy.h"

namespace moiety::api {

Call<ops::Fp8Copy> check(const moiety_fp8_copy_args& args, Phase phase);

// Sets `w.fp8_copy`, and returns the copy's memory. `stack` is the weights.
std::byte* read_fp8_copy(Arguments& read, const char* name, const moiety_tensor* given, const Tensor& stack,
                         ops::Projection& w);

}  // namespace moiety::api
