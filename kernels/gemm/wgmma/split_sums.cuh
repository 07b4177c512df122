// A few long tiles, such as a router's or a shared expert's, would leave most SMs idle. So the blocks of a
// cluster each multiply a part of K, and add up their sums through each other's shared memory:
//
//   round 0   every block sends block r the rth share of its sums, and r adds them in the order of K
//   round 1   block r sends those totals to all
//
// Only block 0 needs the totals, but sending them to all takes no longer, and it paces the inboxes: a thread
// sends only after it has read the round before, so none is overwritten early. A thread's sums meet those of
// the same thread in the other blocks, so nothing else is shared.
#pragma once

#include "kernels/gemm/wgmma/products.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::wgmma {

// One round's. It has a place for each vector of each thread's sums.
class Inbox {
 public:
  static MOIETY_DEVICE void init_barriers() {
#pragma unroll
    for (int round = 0; round < kSumRounds; ++round) barrier_at(kShared.delivered, round).init(1);
  }

  explicit MOIETY_DEVICE Inbox(int round)
      : thread_(ptx::fresh_thread_index() - kWarpgroupThreads), round_(round) {}

  MOIETY_DEVICE void send(u32 block, u32 place, float4 sums) const {
    ptx::store_in_block(shared_at(offset_of(place)), sums, delivered(), block);
  }

  // `turn` is the number of tiles before this one.
  MOIETY_DEVICE void wait_until_full(u32 turn) const {
    if (thread_ == 0) delivered().arrive_and_expect(kShared.inbox_bytes);
    delivered().wait(turn % 2);
  }

  MOIETY_DEVICE float4 operator[](u32 place) const {
    return *reinterpret_cast<const float4*>(shared_memory + offset_of(place));
  }

 private:
  MOIETY_DEVICE ptx::Barrier delivered() const { return barrier_at(kShared.delivered, round_); }
  MOIETY_DEVICE u32 offset_of(u32 place) const {
    return kShared.inboxes + round_ * kShared.inbox_bytes +
           (place * kTactic.consumers * kWarpgroupThreads + thread_) * kVectorBytes;
  }

  u32 thread_, round_;
};

// Called by all consumers of the cluster. It leaves the totals in block 0's `sums`.
MOIETY_DEVICE void add_split_sums(Sums& sums, u32 turn) {
  constexpr int kBlockVectors = kTactic.max_tokens / 8;
  constexpr int kVectors = kBlocks * kBlockVectors, kShare = kVectors / kKParts;
  static_assert(kShare * kKParts == kVectors);
  const u32 own_share = k_part() * kShare;
  const Inbox parts(0), totals(1);

#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    const float* const own = &sums[vector / kBlockVectors][vector % kBlockVectors * 4];
    parts.send(vector / kShare, own_share + vector % kShare, {own[0], own[1], own[2], own[3]});
  }
  parts.wait_until_full(turn);

#pragma unroll
  for (int vector = 0; vector < kShare; ++vector) {
    float4 total = parts[vector];
#pragma unroll
    for (int block = 1; block < kKParts; ++block) {
      const float4 part = parts[block * kShare + vector];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
#pragma unroll
    for (int block = 0; block < kKParts; ++block) totals.send(block, own_share + vector, total);
  }
  totals.wait_until_full(turn);

  if (k_part() != 0) return;
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    const float4 total = totals[vector];
    float* const own = &sums[vector / kBlockVectors][vector % kBlockVectors * 4];
    own[0] = total.x, own[1] = total.y, own[2] = total.z, own[3] = total.w;
  }
}

}  // namespace moiety::wgmma
