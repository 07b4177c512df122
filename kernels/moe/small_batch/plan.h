// The small-batch kernel's variants and shared memory. The kernel and the planner both read them here.
#pragma once

#include "kernels/common/steps/epilogue.h"
#include "kernels/common/steps/small_batch.h"

namespace moiety::small_batch {

struct Variant {
  bool has_shared;
  bool mixed;                     // the shared expert's spec, or its depth in the up GEMM, is its own
  bool in_order;                  // every sum has the order and the roundings that it has in a sorted layer
  Sorted sorted_up, sorted_down;  // only the up GEMM has either; see order.cuh
  bool adapted;                   // the routed experts have an adapter; see SlotLoraSpec
};

// One mma instruction takes this many weight rows and tokens.
constexpr int kRows = 16;
constexpr int kMaxTokens = 8;

constexpr int kMaxWarps = 12;
constexpr int kMaxSlots = 192;  // a thread for each

// Of the adapters' kernel.
constexpr int kLoraThreads = 256;
struct LoraSums {
  float shares[kLoraThreads / kWarpSize][kRankStep];  // each warp's, of one step of the rank
  u16 shrunk[kLoraParts * kMaxLoraRank];
};

// Each warp has a ring of stages. A stage is its weight rows, then a row for each token.
constexpr int kStages = 3;
constexpr int kElementBytes = 2;
constexpr int kRowBytes = kWarpSize * kVectorBytes;  // one copy by a whole warp
constexpr int kDepth = kRowBytes / kElementBytes;

MOIETY_INLINE constexpr int weight_bytes(const GemmSpec& spec) {
  if (spec.form.is_packed())
    return round_up(kRows / packed::kRows * kDepth / packed::kDepth * spec.unit().bytes(), kCacheLineBytes);
  const int scales = spec.form.arrangement == Arrangement::fp8_blocks ? kRows * kDepth / kFp8Block : 0;
  return kRows * kDepth * bytes_of(spec.weights()) + scales * static_cast<int>(sizeof(float));
}

// Quantized weights make smaller stages and more instructions, so they take more warps.
MOIETY_INLINE constexpr int most_warps(const GemmSpec& spec) {
  return spec.form.is_packed() ? kMaxWarps : spec.form.is_fp8() ? 8 : 6;
}

// A group is an expert with at most one slot of each token. The table lies before the rings.
struct alignas(kCacheLineBytes) Table {
  static constexpr u8 kNoSlot = 0xff;
  static constexpr u8 kSharedGroup = kMaxSlots;  // its slots are the tokens' numbers

  alignas(8) u8 slot_in_group[kMaxSlots + 1][kMaxTokens];
  float weight_of_slot[kMaxSlots];
  short expert_of_slot[kMaxSlots], expert_of_group[kMaxSlots + 1];
  u32 groups;                 // of routed experts
  u32 founders[kMaxWarps];    // a bit for each slot that is the first of its group
  bool passes_on[kMaxWarps];  // the unit that a warp inherited goes on past its run
};

// The rings serve both specs. Without a shared expert, the two are the same.
struct Rings {
  int weight_bytes, most_warps;
  int shared_depth;  // 16-bit weights take shallower pieces, to fit the stages of quantized ones

  static MOIETY_INLINE constexpr Rings of(const GemmSpec& routed, const GemmSpec& shared, bool in_order) {
    Rings rings{small_batch::weight_bytes(routed), small_batch::most_warps(routed), kDepth};
    if (shared.codes != DType::none) {
      rings.weight_bytes = greater(rings.weight_bytes, small_batch::weight_bytes(shared));
      rings.most_warps = lesser(rings.most_warps, small_batch::most_warps(shared));
    } else {
      while (kRows * rings.shared_depth * kElementBytes > rings.weight_bytes) rings.shared_depth /= 2;
    }
    // Weights with bounds to apply leave no registers for a second kind, if there are the most warps.
    const auto has_bounds = [&](const GemmSpec& spec) {
      return Bounds::marks_rows(spec.unit()) || (in_order && packed::folds_scales(spec.input, spec.unit()));
    };
    if (shared.codes != routed.codes && (has_bounds(routed) || has_bounds(shared)))
      rings.most_warps = lesser(rings.most_warps, 8);
    return rings;
  }

  MOIETY_INLINE constexpr int stage_bytes(int tokens) const { return weight_bytes + tokens * kRowBytes; }
  MOIETY_INLINE constexpr int ring_bytes(int tokens) const { return kStages * stage_bytes(tokens); }
  // Of a block with so many warps.
  MOIETY_INLINE constexpr int shared_bytes(int warps, int tokens) const {
    return static_cast<int>(sizeof(Table)) + warps * ring_bytes(tokens);
  }
};

}  // namespace moiety::small_batch
