// A warp's own ring of stages. It needs no barrier but the warp's.
#pragma once

#include "kernels/moe/small_batch/order.cuh"

namespace moiety::small_batch {

// All that it takes to load a piece. Working that out takes nearly as many instructions as decoding 4-bit
// weights does. So each lane does it for a different piece, and the warp then reads the lanes in turn.
struct Load {
  Piece piece;
  union {
    RoutedWeights::Source routed;
    SharedWeights::Source shared;
  };

  // This much needs no table.
  static MOIETY_DEVICE Load of(const SmallBatchParams& params, Piece piece) {
    Load load{piece};
    if (kVariant.mixed && piece.is_shared()) {
      load.shared = SharedWeights::locate(piece.gemm(params), piece);
    } else {
      load.routed = RoutedWeights::locate(piece.gemm(params), piece);
    }
    return load;
  }

  MOIETY_DEVICE void look_up_group(const SmallBatchParams& params) {
    piece.tokens = tokens_of_group(piece.group);
    if (kVariant.mixed && piece.is_shared()) {
      SharedWeights::move(piece.gemm(params), 0, shared);
    } else {
      RoutedWeights::move(piece.gemm(params), piece.expert(), routed);
    }
  }
};

// What is left of a warp's run, once it has done some pieces. Lane i has the load of the ith of those left.
struct Remainder {
  u32 groups, length;
  Load load;

  static MOIETY_DEVICE Remainder of(const SmallBatchParams& params, u32 groups, u32 done) {
    const Work work(params, groups);
    const Run run = own_run(work);
    return {groups, run.length - done, Load::of(params, piece_of(work, run.first + done + own_lane()))};
  }
};

// Tokens that a group does not have are not loaded. What their rows held before reaches only sums that are
// dropped.
class Ring {
 public:
  MOIETY_DEVICE Ring(const SmallBatchParams& params, int warp)
      : params_(params), first_(kRings.shared_bytes(warp, tokens())), present_(first_) {}

  MOIETY_DEVICE void load_weights(const Load& load) const {
    if (kVariant.mixed && load.piece.is_shared()) {
      SharedWeights::load(load.piece.gemm(params_), load.piece, load.shared, stage());
    } else {
      RoutedWeights::load(load.piece.gemm(params_), load.piece, load.routed, stage());
    }
  }

  MOIETY_DEVICE void load_tokens(Piece piece) const {
    if (OrderedTokens::kNeeded) return;
    const GemmParams& p = piece.gemm(params_);
    const i32 k = piece.first_k + own_lane() * (kVectorBytes / kElementBytes);
#pragma unroll 1
    for (u32 tokens = piece.tokens; tokens != 0;) {
      const u32 token = kWarpSize - 1 - __clz(static_cast<int>(tokens));
      const u32 row = kUp ? token : table().slot_in_group[piece.group][token];
      ptx::copy_vector(shared_at(present_ + kRings.weight_bytes + swizzled<kRowBytes>(token, own_lane())),
                       static_cast<const u16*>(p.x.data) + row * p.x.row_stride + k, k >= p.k);
      tokens ^= 1U << token;
    }
  }

  // Waits for the present stage, and adds its products to `sums`. On return it may be loaded again.
  // `ordered` is the offset of its OrderedTokens, if those are needed.
  MOIETY_DEVICE void multiply(Sums& sums, bool shared, float divisor, u32 ordered) const {
    ptx::wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    if (kVariant.mixed && shared) {
      SharedWeights::multiply(sums, stage(ordered), divisor);
    } else {
      RoutedWeights::multiply(sums, stage(ordered), divisor);
    }
    __syncwarp();
  }

  MOIETY_DEVICE void advance() {
    present_ += kRings.stage_bytes(tokens());
    if (present_ == first_ + kRings.ring_bytes(tokens())) present_ = first_;
  }

  // Once the ring has drained, it holds a lane's sums for another warp.
  MOIETY_DEVICE Sums& mailbox() const { return reinterpret_cast<Sums*>(shared_memory + first_)[own_lane()]; }

 private:
  // That a stage has room for.
  MOIETY_DEVICE int tokens() const { return OrderedTokens::kNeeded ? 0 : params_.slots.tokens; }

  MOIETY_DEVICE Stage stage(u32 ordered = 0) const {
    return {present_, OrderedTokens::kNeeded ? ordered : present_ + kRings.weight_bytes,
            static_cast<u32>(params_.slots.tokens - 1)};
  }

  const SmallBatchParams& params_;
  u32 first_, present_;  // offsets of stages
};

}  // namespace moiety::small_batch
