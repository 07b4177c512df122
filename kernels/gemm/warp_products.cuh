// What a warp does with one stage of quantized weights; see warp_operands.cuh.
#pragma once

#include "kernels/device/decode.cuh"
#include "kernels/gemm/stage_scales.cuh"
#include "kernels/gemm/warp_operands.cuh"

namespace moiety::warp_tile {

// A stage is multiplied in parts: quarters of its depth, or with FP8 steps of tokens. The caller's
// `meanwhile(part)` runs once a part's first operands have been asked for.
constexpr int kPartDepth = packed::kDepth / 4;
struct Nothing {
  MOIETY_DEVICE void operator()(int /*part*/) const {}
};

// Packed weights are decoded straight into mma's operand, `kAhead` instructions before it is used.
// `offset_of` finds the unit of a row of the tile.
template <int kSteps, int kAhead = 0, class OffsetOf, class Meanwhile = Nothing>
MOIETY_DEVICE void add_decoded(Sums& sums, const StageParts& stage, const Share& share, float divisor,
                               i32 depth_left, const OffsetOf& offset_of, Meanwhile&& meanwhile = {}) {
  static_assert(kRowFragments == 2 || !kSpec.form.is_packed());
  using Row = PackedRow<kSpec.input, kSpec.codes, kSpec.form>;
  const auto rows_of = [&](int fragment) -> PackedRows<Row> {
    const u32 unit = stage.weights + offset_of(share.position(fragment * kInstructionRows));
    const u32 row = lane_index() / packed::kRowLanes;
    return {{unit, row, divisor}, {unit + kSpec.unit().bytes(), row, divisor}};
  };
  PackedRows<Row> rows[] = {rows_of(0), rows_of(1)};
  Operands<kSteps> operands[2];
#pragma unroll
  for (int index = -kAhead; index < packed::kDepth / kInstructionDepth; ++index) {
    const int k = index * kInstructionDepth;
    if (k > 0 && k % kPartDepth == 0 && depth_left <= k)
      break;  // it also keeps the compiler from reading too far ahead
    if (k + kAhead * kInstructionDepth < packed::kDepth) {
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i)
        operands[(index + kAhead) % 2].weights[i] = rows[i].next(index + kAhead);
    }
    if (index < 0) continue;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      operands[index % 2].tokens[step] =
          load_tokens(stage.tokens + k / kDepth * kTactic.max_tokens * kRowBytes, share, step, k % kDepth);
    if (k % kPartDepth == 0) meanwhile(k / kPartDepth);
    operands[index % 2].multiply(sums);
  }
}

// On 9.x and 10.x, ptxas makes two 16-bit instructions of each FP8 one, and each needs registers for its
// sums.
constexpr bool kWidensFp8 = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100;

// FP8: each 128 of K is summed by itself, and then scaled and added in FP32. A step of tokens at a time, so
// that the partial sums take few registers: the branch keeps the compiler from starting them all at once.
// `Mma::add` is called like ptx::mma_fp8.
template <class Mma, class Meanwhile = Nothing>
MOIETY_DEVICE void add_promoted(Sums& sums, const StageParts& stage, const Share& share, int tokens,
                                Meanwhile&& meanwhile = {}) {
  constexpr int kInstructions = kDepth / kInstructionDepth;  // each takes as many bytes as a 16-bit one
  constexpr int kHalves = kWidensFp8 ? 1 : 2;                // of a step, at a time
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
    meanwhile(step);
#pragma unroll
    for (int first = 0; first < 2; first += kHalves) {
      if (first > 0 && share.token(step) + kTokenStep / 2 >= tokens) break;
      float partial[kHalves * kRowFragments][4] = {};
#pragma unroll
      for (int i = 0; i < kInstructions; ++i) {
#pragma unroll
        for (int j = 0; j < kHalves * kRowFragments; ++j)
          Mma::add(partial[j], weights[j / kHalves][i], rows[i].matrices + (first + j % kHalves) * 2);
      }
      const float4 four = scales.of_tokens(share.token(step));
      const float by_token[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
      for (int j = 0; j < kHalves * kRowFragments; ++j) {
        const int half = first + j % kHalves, fragment = j / kHalves;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[step][half][fragment][i] += partial[j][i] * (by_token[half][i % 2] * strips[fragment]);
      }
    }
  }
}

MOIETY_DEVICE void apply_factors(Sums& sums, const GemmParams& p, const Tile& tile, const Share& share) {
  const int lane = ptx::fresh_thread_index() % kWarpSize;
  float own = 0;  // each lane works out the factor of one of 32 weight rows
#pragma unroll
  for (int row = 0; row < 2 * kRowFragments; ++row) {
    if (row % 4 == 0) own = sum_factor(p, tile, share.position(8 * row + lane));
    const float factor = __shfl_sync(kAllLanes, own, row % 4 * 8 + lane / 4);
#pragma unroll
    for (int i = 0; i < 4 * kWarpSteps; ++i) {
      float& sum = sums[i / 4][i / 2 % 2][row / 2][row % 2 * 2 + i % 2];
      sum = __fmul_rn(sum, factor);  // never fused with a bias, so that every epilogue gives the same bits
    }
  }
}

}  // namespace moiety::warp_tile
