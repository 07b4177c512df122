// Draws each operation's argument struct, all but its size.
#pragma once

#include "moiety/backward.h"
#include "moiety/training.h"
#include "tests/fuzz/support/arguments.h"

namespace moiety::fuzz {

moiety_grouped_gemm_args grouped_gemm(Arguments& a);
moiety_route_args route(Arguments& a);
moiety_fused_moe_args fused_moe(Arguments& a);
moiety_batched_moe_args batched_moe(Arguments& a);
moiety_permute_args permute(Arguments& a);
moiety_combine_args combine(Arguments& a);
moiety_layer_args layer(Arguments& a);

moiety_grouped_dglu_args grouped_dglu(Arguments& a);
moiety_grouped_wgrad_args grouped_wgrad(Arguments& a);
moiety_fp8_copy_args fp8_copy(Arguments& a);
moiety_fused_moe_backward_args fused_moe_backward(Arguments& a);
moiety_route_backward_args route_backward(Arguments& a);
moiety_grouped_sum_args grouped_sum(Arguments& a);

moiety_dequantize_args dequantize(Arguments& a);
moiety_swizzle_args swizzle_scales(Arguments& a);
moiety_swizzle_args unswizzle_scales(Arguments& a);
moiety_mxfp8_args quantize_mxfp8(Arguments& a);

}  // namespace moiety::fuzz
