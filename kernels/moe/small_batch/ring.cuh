// A warp's own ring of stages. It needs no barrier but the warp's.
#pragma once

#include "kernels/moe/small_batch/weights.cuh"

namespace moiety::small_batch {

// Tokens that a group does not have are not loaded. What their rows held before reaches only sums that are
// dropped.
class Ring {
 public:
  MOIETY_DEVICE Ring(const SmallBatchParams& params, int warp)
      : params_(params), offset_(shared_bytes(kSpec, warp, params.slots.tokens)) {}

  MOIETY_DEVICE void load_weights(u32 stage, Piece piece, Run columns) const {
    const i32 expert = table().expert_of_group[piece.group];
    if (kUp || expert >= 0) Weights::load(params_.gemm, expert, columns, piece.first_k, at(stage));
  }

  MOIETY_DEVICE void load_tokens(u32 stage, Piece piece) const {
    const GemmParams& p = params_.gemm;
    const i32 k = piece.first_k + lane_index() * (kVectorBytes / kElementBytes);
    const int slot = table().slot_in_group[piece.group][lane_index() % kMaxTokens];
    const u32 present = __ballot_sync(kAllLanes, slot != Table::kNoSlot) % (1U << kMaxTokens);
#pragma unroll 1
    for (u32 tokens = present; tokens != 0; tokens &= tokens - 1) {
      const u32 token = __ffs(static_cast<int>(tokens)) - 1;
      const u32 row = kUp ? token : __shfl_sync(kAllLanes, slot, token);
      ptx::copy_vector(
          shared_at(at(stage).weights + weight_bytes(kSpec) + swizzled<kRowBytes>(token, lane_index())),
          static_cast<const u16*>(p.x.data) + row * p.x.row_stride + k, k >= p.k);
    }
  }

  // Waits for the oldest stage, and gives its products. On return the stage may be loaded again.
  MOIETY_DEVICE Sums multiply(u32 stage) const {
    ptx::wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    const Sums products = Weights::multiply(params_.gemm, at(stage));
    __syncwarp();
    return products;
  }

  // Once the ring has drained, it holds a lane's sums for another warp.
  MOIETY_DEVICE Sums& mailbox() const {
    return reinterpret_cast<Sums*>(shared_memory + offset_)[lane_index()];
  }

 private:
  MOIETY_DEVICE Stage at(u32 stage) const {
    const i32 tokens = params_.slots.tokens;
    return {offset_ + stage * stage_bytes(kSpec, tokens), static_cast<u32>(tokens - 1)};
  }

  const SmallBatchParams& params_;
  u32 offset_;
};

}  // namespace moiety::small_batch
