// Weights with a ColumnOrder, which cost the layer no launch.
//
// A block of the up GEMM works on only a group or two. So it first puts those groups' tokens in order, whole,
// in shared memory, and its stages then bring only weights. It stores the activations at their places in the
// down GEMM's order, so that one reads them like any others.
#pragma once

#include "kernels/moe/small_batch/weights.cuh"

namespace moiety::small_batch {

MOIETY_DEVICE bool holds_for(Sorted sorted, bool shared) { return shared ? sorted.shared : sorted.routed; }

// The groups that a block has pieces of. They are counted as the work takes them, the shared expert first.
struct OwnGroups {
  static constexpr u32 kFirstRouted = kVariant.has_shared ? 1 : 0;

  u32 first, count;

  static MOIETY_DEVICE OwnGroups of(const SmallBatchParams& params, u32 groups) {
    const UpWork work(params, groups);
    const auto number_at = [&](u32 index) {
      const Place at = work.place(index);
      return at.shared ? 0 : kFirstRouted + at.group;
    };
    return {number_at(0), work.pieces() > 0 ? number_at(work.pieces() - 1) + 1 - number_at(0) : 0};
  }

  // Between the table's groups, and their indices among these.
  MOIETY_DEVICE u32 group_at(u32 index) const {
    return kVariant.has_shared && first + index == 0 ? Table::kSharedGroup : first + index - kFirstRouted;
  }
  MOIETY_DEVICE u32 index_of(Piece piece) const {
    return (piece.is_shared() ? 0 : kFirstRouted + piece.group) - first;
  }
};

// They lie after the rings, as [group][step of K] sheets that are laid out as a stage's tokens would be. An
// expert that is not sorted, beside those that are, gets its tokens as they come.
//
// A load that follows the rings' first copies would wait for them all. So the tokens are loaded before those,
// and the last of them stored while the weights are on their way.
class OrderedTokens {
 public:
  static constexpr bool kNeeded = kVariant.sorted_up.any();

  // A lane's vector of one token's row.
  struct Part {
    uint4 values, entries;
    u16 row;     // the index of its group, and then the token
    u16 places;  // 0 if the lane has no part
  };
  struct Batch {
    static constexpr u32 kParts = kVariant.mixed ? 2 : 3;  // as many as there are registers for
    Part parts[kParts];
  };

  MOIETY_DEVICE OrderedTokens(const SmallBatchParams& params, OwnGroups groups)
      : params_(params),
        groups_(groups),
        start_(kRings.shared_bytes(static_cast<int>(blockDim.x / kWarpSize), 0)),
        sheet_bytes_(params.slots.tokens * kRowBytes),
        sheets_(
            ceil_div<u32>(greater(params.gemms[0].k, kVariant.has_shared ? params.gemms[1].k : 0), kDepth)) {}

  // Some blocks will soon need the order of each slot's expert, so a few ask for it ahead of any weights.
  static MOIETY_DEVICE void prefetch(const SmallBatchParams& params, i32 expert) {
    constexpr u32 kTurn = 16;  // of the blocks
    const ColumnOrder& order = params.gemms[0].w_scales.order;
    if (!kVariant.sorted_up.routed || expert < 0 || (threadIdx.x + blockIdx.x) % kTurn != 0) return;
    ptx::prefetch_bytes(order.place_of_column(expert), order.columns * sizeof(ColumnOrder::Entry));
  }

  // Called by the whole block once the table is filled. The warps take the steps of the rows in turn. Returns
  // what is yet to be stored, which a barrier must then follow.
  MOIETY_DEVICE Batch load() const {
    if (sheets_ * kDepth != columns()) zero();
    const u32 lane = own_lane(), warps = blockDim.x / kWarpSize, steps = ceil_div<u32>(columns(), kDepth);
    Batch batch{};
#pragma unroll 1
    for (u32 first = 0; first < groups_.count * kMaxTokens; first += kWarpSize) {
      const u32 index = (first + lane) / kMaxTokens;
      const u32 rows = __ballot_sync(
          kAllLanes, index < groups_.count &&
                         table().slot_in_group[groups_.group_at(index)][lane % kMaxTokens] != Table::kNoSlot);
      const u32 before = __popc(rows & ((1U << lane) - 1)) * steps, all = __popc(rows) * steps;
#pragma unroll 1
      for (u32 number = warp_index(); number < all;) {
        store(batch);
#pragma unroll
        for (u32 i = 0; i < Batch::kParts; ++i, number += warps) {
          batch.parts[i].places = 0;
          if (number >= all) continue;
          const int holder = __popc(__ballot_sync(kAllLanes, before <= number)) - 1;
          const u32 column = (number - __shfl_sync(kAllLanes, before, holder)) * kDepth + lane * kLength;
          if (column < columns()) load_part(batch.parts[i], first + holder, column);
        }
      }
    }
    return batch;
  }

  MOIETY_DEVICE void store(const Batch& batch) const {
#pragma unroll
    for (const Part& part : batch.parts) {
      if (part.places == 0) continue;
      const u32 values[] = {part.values.x, part.values.y, part.values.z, part.values.w};
      const u32 entries[] = {part.entries.x, part.entries.y, part.entries.z, part.entries.w};
#pragma unroll
      for (u32 i = 0; i < kLength; ++i) {
        const auto half = [&](const u32* words) { return static_cast<u16>(words[i / 2] >> i % 2 * 16); };
        const u32 place = lesser<u32>(ColumnOrder::index_in(half(entries)), part.places - 1);
        *reinterpret_cast<u16*>(
            shared_memory + offset_of(part.row / kMaxTokens, part.row % kMaxTokens, place)) = half(values);
      }
    }
  }

  // The offset of a piece's tokens.
  MOIETY_DEVICE u32 of(Piece piece) const { return offset_of(groups_.index_of(piece), 0, piece.first_k); }

 private:
  static constexpr u32 kLength = ColumnOrder::kVectorPlaces;

  MOIETY_DEVICE u32 columns() const {
    return params_.gemms[kVariant.sorted_up.routed ? 0 : 1].w_scales.order.columns;
  }

  MOIETY_DEVICE u32 offset_of(u32 index, u32 token, u32 place) const {
    return start_ + (index * sheets_ + place / kDepth) * sheet_bytes_ +
           (swizzled<kRowBytes>(token, 0) ^ place % kDepth * kElementBytes);
  }

  // For the places that have no column.
  MOIETY_DEVICE void zero() const {
    auto* const vectors = reinterpret_cast<uint4*>(shared_memory + start_);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < groups_.count * sheets_ * sheet_bytes_ / kVectorBytes; i += blockDim.x)
      vectors[i] = {};
    __syncthreads();
  }

  MOIETY_DEVICE void load_part(Part& part, u32 row, u32 column) const {
    const u32 group = groups_.group_at(row / kMaxTokens);
    const bool shared = kVariant.has_shared && group == Table::kSharedGroup;
    const GemmParams& p = params_.gemms[shared ? 1 : 0];
    if (holds_for(kVariant.sorted_up, shared)) {
      part.entries = *reinterpret_cast<const uint4*>(
          p.w_scales.order.place_of_column(table().expert_of_group[group]) + column);
    } else {
      const auto pair = [&](u32 i) { return (column + i + 1) | (column + i + 2) << 16; };
      part.entries = {pair(0), pair(2), pair(4), pair(6)};
    }
    part.values = *reinterpret_cast<const uint4*>(static_cast<const u16*>(p.x.data) +
                                                  row % kMaxTokens * p.x.row_stride + column);
    part.row = static_cast<u16>(row);
    part.places = static_cast<u16>(p.k);
  }

  const SmallBatchParams& params_;
  OwnGroups groups_;
  u32 start_, sheet_bytes_, sheets_;
};

// Where the up GEMM stores a lane's two columns of a unit. Asking for them is apart from using them.
class OutputPlaces {
 public:
  static constexpr bool kVary = kVariant.sorted_down.any();

  OutputPlaces() = default;

  MOIETY_DEVICE OutputPlaces(const SmallBatchParams& params, Piece piece) {
    if (!holds_for(kVariant.sorted_down, piece.is_shared())) return;
    const ColumnOrder::Entry* const places = order_of(params, piece).place_of_column(piece.expert());
#pragma unroll
    for (int half = 0; half < (kGated ? 1 : 2); ++half) {
      if (Sums::row(2 * half) < piece.columns)
        entries_[half] = places[piece.first_column + Sums::row(2 * half)];
    }
  }

  // Of the sum `i`, which is in this column.
  MOIETY_DEVICE i32 of(const SmallBatchParams& params, Piece piece, int i, i32 column) const {
    return holds_for(kVariant.sorted_down, piece.is_shared())
               ? order_of(params, piece).place_in(entries_[i / 2])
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
