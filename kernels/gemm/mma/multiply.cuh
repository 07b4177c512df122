// The main loop of the mma kernel.
#pragma once

#include "kernels/gemm/mma/ring.cuh"
#include "kernels/gemm/mma/transposed.cuh"
#include "kernels/gemm/warp_products.cuh"

namespace moiety::mma {

// Operands are read one instruction ahead. So the barrier comes before a stage's last instruction, which then
// runs while the next stage's first operands arrive.
template <int kSteps>
MOIETY_DEVICE void multiply_stages(Sums& sums, const Share& share, Ring& ring, int stages) {
  constexpr int kInstructions = kSheetDepth / kInstructionDepth;
  // Copies are spread among the instructions, unless the very next stage is waiting for them.
  constexpr int kParts = kTactic.stages > 2 ? kInstructions - 1 : 1;
  Operands<kSteps> operands[2];
  operands[0].load(ring.current(), share, 0);
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      if (i == kInstructions - 1) ring.advance();
      operands[(i + 1) % 2].load(ring.current(), share, (i + 1) % kInstructions * kInstructionDepth);
      if (i < kParts) ring.refill(i, kParts);
      operands[i % 2].multiply(sums);
    }
  } while (--stages > 0);
}

template <DType kCodes>
struct Fp8Mma {
  static MOIETY_DEVICE void add(float (&sums)[4], const ptx::Fragment& a, const u32* b) {
    ptx::mma_fp8<kCodes, kSpec.input>(sums, a, b);
  }
};

// Spreads a refill over the parts of a quantized stage. In one burst, its copies would hold up the reads of
// the operands.
class SpreadRefill {
 public:
  explicit MOIETY_DEVICE SpreadRefill(Ring& ring) : ring_(ring) {}

  MOIETY_DEVICE void operator()(int part) {
    if (part >= kParts) return;
    ring_.refill(part, kParts);
    started_ = part + 1;
  }

  // A stage may end early.
  MOIETY_DEVICE void finish() {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part >= started_) ring_.refill(part, kParts);
    }
  }

 private:
  static constexpr int kStageParts = is_fp8(kSpec.input) ? kWarpSteps : packed::kDepth / kPartDepth;
  // If the very next stage is waiting for the copies, only a wide tile has time to spread them, over half.
  static constexpr int kParts = kTactic.stages > 2        ? kStageParts
                                : kTactic.max_tokens > 64 ? kStageParts / 2
                                                          : 1;

  Ring& ring_;
  int started_ = 0;
};

// A stage of quantized weights is long enough to hide the wait for its first operands.
template <int kSteps>
MOIETY_DEVICE void multiply_quantized_stages(Sums& sums, const Share& share, Ring& ring, const GemmParams& p,
                                             const Tile& tile, int left, int rest) {
  const float divisor = p.w_scales.bounds.unit_for(kSpec.input, kSpec.unit(), tile.group);
#pragma unroll 1
  for (; left > rest; --left) {
    SpreadRefill refill(ring);
    // A stage that pads a short tile has no scales.
    if (const i32 depth_left = p.k - (Ring::stages_of(p) - left) * Ring::kStageDepth; depth_left > 0) {
      if constexpr (kSpec.transposed) {
        add_transposed<kSteps>(sums, ring.current(), share, divisor, depth_left, refill);
      } else if constexpr (kPacked) {
        add_decoded<kSteps, 1>(
            sums, ring.current(), share, divisor, depth_left,
            [](int position) { return weight_bytes(kSpec, position); }, refill);
      } else {
        add_promoted<Fp8Mma<kSpec.codes>>(sums, ring.current(), share, tile.rows, refill);
      }
    }
    refill.finish();
    ring.advance();
  }
}

// Of the tile's stages `left` remain. This adds at least one, and leaves `rest`.
//
// There is a loop for each number of steps, so that a narrow tile costs what it holds. All warps take the
// same one, since its barrier is theirs.
template <int kSteps = kWarpSteps>
MOIETY_DEVICE void multiply(Sums& sums, const Share& share, Ring& ring, const GemmParams& p, const Tile& tile,
                            int left, int rest) {
  if constexpr (kSteps > 1 && !is_fp8(kSpec.input)) {
    if (tile.rows <= (kSteps - 1) * kTactic.token_warps * kTokenStep)
      return multiply<kSteps - 1>(sums, share, ring, p, tile, left, rest);
  }
  if constexpr (kSpec.codes != DType::none) {
    multiply_quantized_stages<kSteps>(sums, share, ring, p, tile, left, rest);
  } else {
    multiply_stages<kSteps>(sums, share, ring, left - rest);
  }
}

}  // namespace moiety::mma
