// The checks of the operations on quantized formats.
#pragma once

#include "moiety/quantized.h"
#include "src/api/check.h"
#include "src/ops/quant/one_step.h"

namespace moiety::api {

Call<ops::Dequantize> check(const moiety_dequantize_args& args, Phase phase);
template <bool kInverse>
Call<ops::Swizzle<kInverse>> check_swizzle(const moiety_swizzle_args& args, Phase phase);
Call<ops::QuantizeMxfp8> check(const moiety_mxfp8_args& args, Phase phase);

}  // namespace moiety::api
