// Weights with a ColumnOrder, which cost the layer no launch. The up GEMM keeps all of x in shared memory.
// A stage brings the order's entries in place of its tokens, and the warp then picks those from x. The
// activations are stored at their places in the down GEMM's order, so that one reads them like any others.
#pragma once

#include "kernels/device/staged_row.cuh"
#include "kernels/moe/small_batch/weights.cuh"

namespace moiety::small_batch {

MOIETY_DEVICE bool holds_for(Sorted sorted, Piece piece) {
  return piece.is_shared() ? sorted.shared : sorted.routed;
}

// It lies after the rings.
class StagedTokens {
 public:
  static constexpr bool kNeeded = kVariant.sorted_up.any();

  explicit MOIETY_DEVICE StagedTokens(const SmallBatchParams& params)
      : gemm_(params.gemms[kVariant.sorted_up.routed ? 0 : 1]),
        tokens_(params.slots.tokens),
        start_(kRings.shared_bytes(static_cast<int>(blockDim.x / kWarpSize), params.slots.tokens)) {}

  // Called by the whole block, which must wait for the copies before its next barrier.
  MOIETY_DEVICE void load() const {
    if (threadIdx.x < tokens_) row(threadIdx.x).write_zeros();
#pragma unroll 1
    for (u32 token = 0; token < tokens_; ++token) {
      const auto* const from = reinterpret_cast<const uint4*>(gemm_.x.address(kRouted.input, token, 0));
#pragma unroll 1
      for (u32 vector = threadIdx.x; vector < row(token).vectors(); vector += blockDim.x)
        ptx::copy_vector(shared_at(row(token).offset_of(vector)), from + vector, false);
    }
  }

  // A lane's entries go where its vector of the first token would. `rows` is the offset of a stage's tokens.
  static MOIETY_DEVICE void load_entries(const GemmParams& p, Piece piece, u32 rows) {
    const i32 k = piece.first_k + own_lane() * ColumnOrder::kVectorPlaces;
    ptx::copy_vector(shared_at(rows + swizzled<kRowBytes>(0, own_lane())),
                     p.w_scales.order.column_of_place(piece.expert()) + k, k >= p.k);
  }

  // Once the lane's own copy has landed. `tokens` has a bit for each.
  MOIETY_DEVICE void pick(u32 tokens, u32 rows) const {
    const auto own = [&](u32 token) -> uint4& {
      return *reinterpret_cast<uint4*>(shared_memory + rows + swizzled<kRowBytes>(token, own_lane()));
    };
    if (tokens == 0) return;
    const uint4 entries = own(0);
#pragma unroll 1
    for (; tokens != 0; tokens &= tokens - 1) {
      const u32 token = __ffs(static_cast<int>(tokens)) - 1;
      own(token) = row(token).at(entries);
    }
  }

 private:
  MOIETY_DEVICE StagedRow row(u32 token) const {
    const i32 columns = gemm_.w_scales.order.columns;
    return {start_ + token * staged_row_bytes(columns), static_cast<u32>(columns)};
  }

  const GemmParams& gemm_;
  u32 tokens_, start_;
};

// Where the up GEMM stores a lane's two columns of a unit. Asking for them is apart from using them.
class OutputPlaces {
 public:
  static constexpr bool kVary = kVariant.sorted_down.any();

  OutputPlaces() = default;

  MOIETY_DEVICE OutputPlaces(const SmallBatchParams& params, Piece piece) {
    if (!holds_for(kVariant.sorted_down, piece)) return;
    const ColumnOrder::Entry* const places = order_of(params, piece).place_of_column(piece.expert());
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half) {
      if (Sums::row(2 * half) < piece.columns)
        entries_[half] = places[piece.first_column + Sums::row(2 * half)];
    }
  }

  // Of the sum `i`, which is in this column.
  MOIETY_DEVICE i32 of(const SmallBatchParams& params, Piece piece, int i, i32 column) const {
    return holds_for(kVariant.sorted_down, piece) ? order_of(params, piece).place_in(entries_[i / 2])
                                                  : column;
  }

 private:
  static MOIETY_DEVICE const ColumnOrder& order_of(const SmallBatchParams& params, Piece piece) {
    return params.down_orders[piece.is_shared() ? 1 : 0];
  }

  u32 entries_[2] = {};
};

// Zeroes the activations at the places that have no column. Rows are dealt from the last block down.
MOIETY_DEVICE void zero_padding(const SmallBatchParams& params, bool shared) {
  const ColumnOrder& order = params.down_orders[shared ? 1 : 0];
  if (order.places == order.columns) return;
  const u32 rows = params.slots.tokens * (shared ? 1 : params.slots.top_k);
#pragma unroll 1
  for (u32 row = gridDim.x - 1 - blockIdx.x; row < rows; row += gridDim.x) {
    const i32 expert = shared ? 0 : table().expert_of_slot[row];
#pragma unroll 1
    for (i32 place = static_cast<i32>(threadIdx.x); expert >= 0 && place < order.places;
         place += static_cast<i32>(blockDim.x)) {
      if (order.column_of_place(expert)[place] == 0)
        params.gemms[shared ? 1 : 0].out.store(kRouted.input, row, place, 0);
    }
  }
}

}  // namespace moiety::small_batch
