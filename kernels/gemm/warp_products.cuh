// What a warp does with one stage of quantized weights; see warp_operands.cuh.
#pragma once

#include "kernels/device/decode.cuh"
#include "kernels/gemm/stage_scales.cuh"
#include "kernels/gemm/warp_operands.cuh"

namespace moiety::warp_tile {

// Packed weights are decoded straight into mma's operand. `offset_of` finds the unit of a row of the tile.
template <int kSteps, class OffsetOf>
MOIETY_DEVICE void add_decoded(Sums& sums, const StageParts& stage, const Share& share, float divisor,
                               i32 depth_left, const OffsetOf& offset_of) {
  static_assert(kRowFragments == 2 || !kSpec.form.is_packed());
  using Row = PackedRow<kSpec.input, kSpec.codes, kSpec.form>;
  const auto rows_of = [&](int fragment) -> PackedRows<Row> {
    const u32 unit = stage.weights + offset_of(share.position(fragment * kInstructionRows));
    const u32 row = lane_index() / packed::kRowLanes;
    return {{unit, row, divisor}, {unit + kSpec.unit().bytes(), row, divisor}};
  };
  PackedRows<Row> rows[] = {rows_of(0), rows_of(1)};
#pragma unroll
  for (int k = 0; k < packed::kDepth; k += kInstructionDepth) {
    if (k > 0 && k % 32 == 0 && depth_left <= k)
      break;  // it also keeps the compiler from reading too far ahead
    Operands<kSteps> operands;
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) operands.weights[i] = rows[i].next(k / kInstructionDepth);
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      operands.tokens[step] =
          load_tokens(stage.tokens + k / kDepth * kTactic.max_tokens * kRowBytes, share, step, k % kDepth);
    operands.multiply(sums);
  }
}

// On 9.x and 10.x, ptxas makes two 16-bit instructions of each FP8 one, and each needs registers for its
// sums.
constexpr bool kWidensFp8 = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100;

// FP8: each 128 of K is summed by itself, and then scaled and added in FP32. A step of tokens at a time, so
// that the partial sums take few registers: the branch keeps the compiler from starting them all at once.
// Where FP8 is widened it takes half a step.
// `Mma::add` is called like ptx::mma_fp8.
template <class Mma>
MOIETY_DEVICE void add_promoted(Sums& sums, const StageParts& stage, const Share& share, int tokens) {
  constexpr int kInstructions = kDepth / kInstructionDepth;  // each takes as many bytes as a 16-bit one
  const StageScales scales(stage.scales);
  ptx::Fragment weights[kRowFragments][kInstructions];
  float strips[kRowFragments];
#pragma unroll
  for (int fragment = 0; fragment < kRowFragments; ++fragment) {
    strips[fragment] = scales.of_strip(share.position(fragment * kInstructionRows));
#pragma unroll
    for (int i = 0; i < kInstructions; ++i)
      weights[fragment][i] = load_weights(stage.weights, share, fragment, i * kInstructionDepth);
  }
#pragma unroll
  for (int step = 0; step < kWarpSteps; ++step) {
    if (share.token(step) >= tokens) break;
    ptx::Fragment rows[kInstructions];
#pragma unroll
    for (int i = 0; i < kInstructions; ++i)
      rows[i] = load_tokens(stage.tokens, share, step, i * kInstructionDepth);
    const float4 four = scales.of_tokens(share.token(step));
    const float by_token[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kWidensFp8 && half == 1 && share.token(step) + kTokenStep / 2 >= tokens) break;
      float partial[kRowFragments][4] = {};
#pragma unroll
      for (int i = 0; i < kInstructions * kRowFragments; ++i) {
        const int fragment = i % kRowFragments, k = i / kRowFragments;
        Mma::add(partial[fragment], weights[fragment][k], rows[k].matrices + half * 2);
      }
#pragma unroll
      for (int fragment = 0; fragment < kRowFragments; ++fragment) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[step][half][fragment][i] += partial[fragment][i] * (by_token[half][i % 2] * strips[fragment]);
      }
    }
  }
}

MOIETY_DEVICE void apply_factors(Sums& sums, const GemmParams& p, const Tile& tile, const Share& share) {
#pragma unroll
  for (int row = 0; row < 2 * kRowFragments; ++row) {
    const float factor =
        sum_factor(p, tile, share.position(8 * row) + ptx::fresh_thread_index() % kWarpSize / 4);
#pragma unroll
    for (int i = 0; i < 4 * kWarpSteps; ++i) {
      float& sum = sums[i / 4][i / 2 % 2][row / 2][row % 2 * 2 + i % 2];
      sum = __fmul_rn(sum, factor);  // never fused with a bias, so that every epilogue gives the same bits
    }
  }
}

}  // namespace moiety::warp_tile
