// What a warp does with one stage of quantized weights in a backward pass; see gemm/transposed.cuh.
#pragma once

#include "kernels/gemm/transposed.cuh"
#include "kernels/gemm/warp_products.cuh"

namespace moiety::warp_tile {

template <int kSteps, class Meanwhile>
MOIETY_DEVICE void add_transposed(Sums& sums, const StageParts& stage, const Share& share, float divisor,
                                  i32 depth_left, Meanwhile& meanwhile) {
  static_assert(kRowFragments == kBlocks || !kSpec.transposed);
  const auto offset_of = [](int row) { return weight_bytes(kSpec, row); };
#pragma unroll
  for (int k = 0; k < packed::kDepth; k += kInstructionDepth) {
    if (k > 0 && k % kPartDepth == 0 && depth_left <= k) break;  // as in add_decoded
    const TransposedStep weights(stage.weights, stage.scales, offset_of, share.position(0), k, divisor);
    Operands<kSteps> operands;
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) operands.weights[i] = weights.operand(i);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      operands.tokens[step] =
          load_tokens(stage.tokens + k / kDepth * kTactic.max_tokens * kRowBytes, share, step, k % kDepth);
    if (k % kPartDepth == 0) meanwhile(k / kPartDepth);
    operands.multiply(sums);
  }
}

}  // namespace moiety::warp_tile
