// What a consumer does with one stage of quantized weights in a backward pass; see gemm/transposed.cuh.
#pragma once

#include "kernels/gemm/transposed.cuh"
#include "kernels/gemm/wgmma/products.cuh"

namespace moiety::wgmma {

// Two steps are in flight while a third is decoded. It is turned into the registers that the first frees.
template <int kTokens>
class TransposedProducts {
 public:
  MOIETY_DEVICE TransposedProducts(Sums& sums, int consumer, float divisor)
      : sums_(sums),
        divisor_(divisor),
        position_(consumer * kPanelRows + warp_index() % kWarpgroupWarps * kWarpStride) {}

  MOIETY_DEVICE void add(const Stage& stage, Place place) {
    const auto offset_of = [](int row) { return weight_offset(kSpec, row); };
#pragma unroll
    for (int k = 0; k < kStageDepth; k += TransposedStep::kDepth) {
      const TransposedStep step(stage.offset(), stage.scales(), offset_of, position_, k, divisor_);
      if (k >= 2 * TransposedStep::kDepth) ptx::wgmma_wait<1>();
      ptx::Fragment weights[] = {step.operand(0), step.operand(1)};
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) ptx::pin(weights[i / 4].matrices[i % 4]);
      ptx::wgmma_fence();
      const auto tokens =
          tokens_of(stage) + (k / kDepth * kTactic.max_tokens * kRowBytes + k % kDepth * kElementBytes);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::Wgmma<kTokens>::template run<kSpec.input>(sums_[block], weights[block].matrices, tokens,
                                                       k > 0 || !place.first);
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
    stage.release();
  }

 private:
  Sums& sums_;
  float divisor_;  // see PackedRow
  int position_;
};

}  // namespace moiety::wgmma
