// What stands in for the sort: every block groups the slots for itself, a thread for each slot.
#pragma once

#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/moe/small_batch/plan.h"

namespace moiety::small_batch {

// lane_index, in a form whose quotients the compiler takes with plain shifts.
MOIETY_DEVICE int own_lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

MOIETY_DEVICE Table& table() { return *reinterpret_cast<Table*>(shared_memory); }

// The slot that founds `slot`'s group: the first with its expert. A token's second visit to an expert founds
// a group of its own. Called by whole warps; a slot with no expert gets -1.
MOIETY_DEVICE int founder_of(int slot, int expert, int first_slot_of_token) {
  const u32 lower_lanes = (1U << own_lane()) - 1;
  const u32 alike = __match_any_sync(kAllLanes, expert) & lower_lanes;
  const int first_of_warp = slot - own_lane();
  int first = alike == 0 ? slot : first_of_warp + __ffs(static_cast<int>(alike)) - 1;
  int latest = alike == 0 ? -1 : first_of_warp + kWarpSize - 1 - __clz(static_cast<int>(alike));
  if (expert < 0) return -1;
#pragma unroll 8
  for (int other = 0; other < first_of_warp; ++other) {
    if (table().expert_of_slot[other] != expert) continue;
    first = lesser(first, other);
    latest = greater(latest, other);
  }
  return latest >= first_slot_of_token ? slot : first;
}

MOIETY_DEVICE int founders_before(int slot) {
  int count = 0;
  for (int word = 0; word * kWarpSize < slot; ++word) {
    const int bits = slot - word * kWarpSize;
    count += __popc(table().founders[word] & (bits < kWarpSize ? (1U << bits) - 1 : kAllLanes));
  }
  return count;
}

// A bit for each.
MOIETY_DEVICE u8 tokens_of_group(u32 group) {
  const u64 slots = *reinterpret_cast<const u64*>(table().slot_in_group[group]);
  u32 tokens = 0;
#pragma unroll
  for (int token = 0; token < kMaxTokens; ++token)
    tokens |= static_cast<u8>(slots >> 8 * token) != Table::kNoSlot ? 1U << token : 0;
  return tokens;
}

// A thread's slot. Threads past the last slot have no expert.
struct OwnSlot {
  int token = 0, expert = -1;
  float weight = 0;

  explicit MOIETY_DEVICE OwnSlot(const Slots& slots) {
    const u32 slot = threadIdx.x;
    if (slot >= static_cast<u32>(slots.tokens * slots.top_k)) return;
    token = slots.tokens == 1 ? 0 : static_cast<int>(slot / slots.top_k);
    expert = slots.expert(token, slot - token * slots.top_k);
    weight = slots.weight(token, slot - token * slots.top_k);
  }
};

// Called by the whole block. The groups are in the order of their founders. If there is none, entry 0 has no
// expert and no slots.
MOIETY_DEVICE void fill_table(const Slots& slots, const OwnSlot& own) {
  Table& entries = table();
  const auto [token, expert, weight] = own;
  const int slot = static_cast<int>(threadIdx.x);
  const int count = slots.tokens * slots.top_k;
  if (slot < greater(count, 1)) {
    *reinterpret_cast<u64*>(entries.slot_in_group[slot]) = ~u64{0};
    entries.expert_of_group[slot] = -1;
    entries.expert_of_slot[slot] = static_cast<short>(expert);
    entries.weight_of_slot[slot] = weight;
  }
  __syncthreads();

  const int founder = founder_of(slot, expert, token * slots.top_k);
  const u32 founders = __ballot_sync(kAllLanes, founder == slot);
  if (own_lane() == 0) entries.founders[slot / kWarpSize] = founders;
  __syncthreads();

  if (expert >= 0) {
    const int group = founders_before(founder);
    entries.slot_in_group[group][token] = static_cast<u8>(slot);
    if (founder == slot) entries.expert_of_group[group] = static_cast<short>(expert);
  }
  if (threadIdx.x == blockDim.x - 1) entries.groups = founders_before(count);
  __syncthreads();
}

}  // namespace moiety::small_batch
