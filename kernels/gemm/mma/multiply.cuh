// The main loop of the mma kernel.
#pragma once

#include "kernels/gemm/mma/load.cuh"
#include "kernels/gemm/mma/transposed.cuh"
#include "kernels/gemm/warp_products.cuh"

namespace moiety::mma {

MOIETY_DEVICE StageParts parts_of(u32 stage) {
  return {stage, stage + kShared.tokens, stage + kShared.scales};
}

MOIETY_DEVICE u32 stage_after(u32 stage) {
  return stage + kShared.stage_bytes == kShared.bytes ? 0 : stage + kShared.stage_bytes;
}

// Operands are read one instruction ahead. So the barrier comes before a stage's last instruction, which then
// runs while the next stage's first operands arrive.
template <int kSteps>
MOIETY_DEVICE void multiply_stages(Sums& sums, const Share& share, Loader& loader, i32 depth) {
  constexpr int kInstructions = kDepth / kInstructionDepth;
  // Copies are spread among the instructions, unless the very next stage is waiting for them.
  constexpr int kParts = kTactic.stages > 2 ? kInstructions - 1 : 1;
  u32 current = 0;
  u32 spare = kShared.bytes - kShared.stage_bytes;
  Operands<kSteps> operands[2];
  operands[0].load(parts_of(current), share, 0);
#pragma unroll 1
  for (i32 k = 0; k < depth; k += kDepth) {
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      if (i == kInstructions - 1) {
        loader.finish(spare);
        Loader::wait<kTactic.stages - 2>();
        spare = current;
        current = stage_after(current);
      }
      operands[(i + 1) % 2].load(parts_of(current), share, (i + 1) % kInstructions * kInstructionDepth);
      if (i < kParts) loader.start(spare, i, kParts);
      operands[i % 2].multiply(sums);
    }
  }
}

template <DType kCodes>
struct Fp8Mma {
  static MOIETY_DEVICE void add(float (&sums)[4], const ptx::Fragment& a, const u32* b) {
    ptx::mma_fp8<kCodes, kSpec.input>(sums, a, b);
  }
};

// A stage of quantized weights is long enough to hide the wait for its first operands.
template <int kSteps>
MOIETY_DEVICE void multiply_quantized_stages(Sums& sums, const Share& share, Loader& loader,
                                             const GemmParams& p, const Tile& tile) {
  const float divisor = p.w_scales.bounds.unit_for(kSpec.input, kSpec.unit(), tile.group);
  u32 current = 0;
  u32 spare = kShared.bytes - kShared.stage_bytes;
#pragma unroll 1
  for (i32 k = 0; k < p.k; k += stage_depth(kSpec)) {
    loader.start(spare);
    if constexpr (kSpec.transposed) {
      add_transposed<kSteps>(sums, parts_of(current), share, divisor, p.k - k);
    } else if constexpr (kSpec.form.is_packed()) {
      add_decoded<kSteps>(sums, parts_of(current), share, divisor, p.k - k,
                          [](int position) { return weight_bytes(kSpec, position); });
    } else {
      add_promoted<Fp8Mma<kSpec.codes>>(sums, parts_of(current), share, tile.rows);
    }
    loader.finish(spare);
    Loader::wait<kTactic.stages - 2>();
    spare = current;
    current = stage_after(current);
  }
}

// There is a loop for each number of steps, so that a narrow tile costs what it holds. All warps take the
// same one, since its barrier is theirs.
template <int kSteps = kWarpSteps>
MOIETY_DEVICE void multiply_narrowest(Sums& sums, const Share& share, Loader& loader, const GemmParams& p,
                                      const Tile& tile) {
  if constexpr (kSteps > 1 && !is_fp8(kSpec.input)) {
    if (tile.rows <= (kSteps - 1) * kTactic.token_warps * kTokenStep) {
      return multiply_narrowest<kSteps - 1>(sums, share, loader, p, tile);
    }
  }
  if constexpr (kSpec.codes != DType::none) {
    multiply_quantized_stages<kSteps>(sums, share, loader, p, tile);
  } else {
    multiply_stages<kSteps>(sums, share, loader, p.k);
  }
}

// On return no thread is using shared memory, and no copy is in flight.
MOIETY_DEVICE void multiply_tile(Sums& sums, const GemmParams& p, const Tile& tile, const Share& share) {
  Loader loader(p, tile);
#pragma unroll 1
  for (int stage = 0; stage < kTactic.stages - 1; ++stage) {
    loader.start(stage * kShared.stage_bytes);
    loader.finish(stage * kShared.stage_bytes);
  }
  Loader::wait<kTactic.stages - 2>();
  multiply_narrowest(sums, share, loader, p, tile);
  if (has_sum_factors(kSpec, p, tile.group)) apply_factors(sums, p, tile, share);
  Loader::wait<0>();
}

}  // namespace moiety::mma
