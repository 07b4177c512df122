// What stands in for the sort: every block groups the slots for itself, a thread for each slot.
#pragma once

#include "configuration.h"  // generated: kRouted, kShared, kVariant and kGate
#include "kernels/device/either.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/moe/small_batch/plan.h"

namespace moiety::small_batch {

constexpr bool kUp = kRouted.gather;
__device__ constexpr Rings kRings = Rings::of(kRouted, kShared, kVariant.in_order);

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

// A bit for each. Only kNoSlot has both of its top bits set, and one product gathers a bit from four bytes.
MOIETY_DEVICE u8 tokens_of_group(u32 group) {
  static_assert(kMaxSlots <= 0xc0 && Table::kNoSlot >= 0xc0);
  const auto bits_for = [](u32 slots) { return (~(slots & slots << 1) & 0x80808080) * 0x00204081 >> 28; };
  const uint2 slots = *reinterpret_cast<const uint2*>(table().slot_in_group[group]);
  return bits_for(slots.x) | bits_for(slots.y) << 4;
}

// A thread's slot. Threads past the last slot have no expert.
struct OwnSlot {
  int token = 0, expert = -1;
  float weight = 0;
};

MOIETY_DEVICE bool fits_first_warp(const Slots& slots) {
  return slots.tokens == 1 && slots.top_k <= kWarpSize;
}

// Each slot of a single token is a group, unless it is skipped.
MOIETY_DEVICE void group_one_token(const OwnSlot& own) {
  Table& entries = table();
  const u32 slot = own_lane(), local = __ballot_sync(kAllLanes, own.expert >= 0);
  if (own.expert >= 0) {
    const int group = __popc(local & ((1U << slot) - 1));
    *reinterpret_cast<u64*>(entries.slot_in_group[group]) = ~u64{0xff} | slot;
    entries.expert_of_group[group] = static_cast<short>(own.expert);
  }
  if (slot == 0) entries.groups = __popc(local);
}

// The groups are in the order of their founders.
MOIETY_DEVICE void group_tokens(const Slots& slots, const OwnSlot& own) {
  Table& entries = table();
  const auto [token, expert, weight] = own;
  const int slot = static_cast<int>(threadIdx.x);
  const int count = slots.tokens * slots.top_k;
  if (slot < count) *reinterpret_cast<u64*>(entries.slot_in_group[slot]) = ~u64{0};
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
}

// What does not depend on the ids.
MOIETY_DEVICE void start_table(const Slots& slots) {
  if (!kVariant.has_shared || threadIdx.x >= kMaxTokens) return;
  const int token = static_cast<int>(threadIdx.x);
  table().slot_in_group[Table::kSharedGroup][token] = token < slots.tokens ? token : Table::kNoSlot;
  if (token == 0) table().expert_of_group[Table::kSharedGroup] = 0;
}

// Called by the whole block.
MOIETY_DEVICE void fill_table(const Slots& slots, const OwnSlot& own) {
  if (threadIdx.x < static_cast<u32>(slots.tokens * slots.top_k)) {
    table().expert_of_slot[threadIdx.x] = static_cast<short>(own.expert);
    table().weight_of_slot[threadIdx.x] = own.weight;
  }
  if (!fits_first_warp(slots)) {
    group_tokens(slots, own);
  } else if (threadIdx.x < kWarpSize) {
    group_one_token(own);
  }
  __syncthreads();
}

}  // namespace moiety::small_batch
