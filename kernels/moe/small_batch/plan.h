// The small-batch kernel's shared memory. The kernel and the planner both read it here.
#pragma once

#include "kernels/common/steps/epilogue.h"
#include "kernels/common/steps/small_batch.h"

namespace moiety::small_batch {

// One mma instruction takes this many weight rows and tokens.
constexpr int kRows = 16;
constexpr int kMaxTokens = 8;

// Quantized weights make smaller stages and more instructions, so they take more warps.
constexpr int kMaxWarps = 12;
MOIETY_INLINE constexpr int most_warps(const GemmSpec& spec) {
  return spec.form.is_packed() ? kMaxWarps : spec.form.is_fp8() ? 8 : 6;
}
constexpr int kMaxSlots = 192;  // a thread for each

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
MOIETY_INLINE constexpr int stage_bytes(const GemmSpec& spec, int tokens) {
  return weight_bytes(spec) + tokens * kRowBytes;
}
MOIETY_INLINE constexpr int ring_bytes(const GemmSpec& spec, int tokens) {
  return kStages * stage_bytes(spec, tokens);
}

// A group is an expert with at most one slot of each token. The table lies before the rings.
struct alignas(kCacheLineBytes) Table {
  static constexpr u8 kNoSlot = 0xff;

  alignas(8) u8 slot_in_group[kMaxSlots][kMaxTokens];
  float weight_of_slot[kMaxSlots];
  short expert_of_slot[kMaxSlots], expert_of_group[kMaxSlots];
  u32 groups;
  u32 founders[kMaxWarps];    // a bit for each slot that is the first of its group
  bool passes_on[kMaxWarps];  // the unit that a warp inherited goes on past its run
};

MOIETY_INLINE constexpr int shared_bytes(const GemmSpec& spec, int warps, int tokens) {
  return static_cast<int>(sizeof(Table)) + warps * ring_bytes(spec, tokens);
}

}  // namespace moiety::small_batch
