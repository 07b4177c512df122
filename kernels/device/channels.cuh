// The two channels between the roles of a warp-specialised kernel (from SM90 on): a ring of stages, and a
// queue of tiles. Template arguments that name barriers or entries are offsets in shared memory.
#pragma once

#include "kernels/common/tiles/channel_sizes.h"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/barrier.cuh"

namespace moiety {

constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpSize;

MOIETY_DEVICE ptx::Barrier barrier_at(u32 offset, u32 index) {
  return {shared_at(offset + index * kBarrierBytes)};
}

MOIETY_DEVICE void sync_consumer(int consumer) { ptx::sync_threads(1 + consumer, kWarpgroupThreads); }

template <int kCluster>
MOIETY_DEVICE void sync_all_blocks() {
  if constexpr (kCluster > 1) {
    ptx::sync_cluster();
  } else {
    __syncthreads();
  }
}

// A role's place in the ring. Every role visits every stage in the same order.
//
//   full[s]    the loads have landed; consumers wait on it
//   empty[s]   every consumer warp of the cluster has finished reading; loaders wait on it
//
// One lane arrives for its warp, or with `kEveryLane` all do in their own block.
template <int kStages, int kCluster, u32 kFull, u32 kEmpty, bool kEveryLane = false>
class RingPlace {
 public:
  static_assert(kStages < kQueueDepth);  // see Queue

  // Called by one thread, and the same one as Queue's: synccheck loses count if several do it at once.
  static MOIETY_DEVICE void init_barriers(int loads, int consumers) {
    init_arrivals(loads, (kCluster - 1 + (kEveryLane ? kWarpSize : 1)) * consumers * kWarpgroupWarps);
  }

  // The same for a ring that is not emptied by `release`.
  static MOIETY_DEVICE void init_arrivals(int filling, int emptying) {
#pragma unroll
    for (u32 index = 0; index < kStages; ++index) {
      barrier_at(kFull, index).init(filling);
      barrier_at(kEmpty, index).init(emptying);
    }
  }

  MOIETY_DEVICE u32 index() const { return index_; }
  MOIETY_DEVICE ptx::Barrier full() const { return barrier_at(kFull, index_); }
  MOIETY_DEVICE ptx::Barrier empty() const { return barrier_at(kEmpty, index_); }

  MOIETY_DEVICE void wait_until_full() const { full().wait(lap_); }
  MOIETY_DEVICE void wait_until_empty() const { empty().wait(lap_ ^ 1); }

  // Called by every consumer warp. Each block of a cluster writes into all, so all are told.
  MOIETY_DEVICE void release() const {
    if constexpr (kEveryLane) {
      static_assert(kCluster <= 2);
      empty().arrive();
      if (kCluster > 1 && lane_index() == 0) ptx::arrive_in_block(empty(), blockIdx.x % kCluster ^ 1);
    } else if constexpr (kCluster > 1) {
      if (lane_index() < kCluster) ptx::arrive_in_block(empty(), lane_index());
    } else {
      if (lane_index() == 0) empty().arrive();
    }
  }

  MOIETY_DEVICE void advance() {
    if (++index_ == kStages) {
      index_ = 0;
      lap_ ^= 1;
    }
  }

  MOIETY_DEVICE void retreat() {
    if (index_-- == 0) {
      index_ = kStages - 1;
      lap_ ^= 1;
    }
  }

 private:
  u32 index_ = 0, lap_ = 0;
};

// A role's place in the queue. Nothing tells the writer that an entry has been read, and nothing needs to: it
// loads a stage for every entry that it pushes, so the ring keeps it within its stages of all readers.
template <int kCluster, u32 kEntries, u32 kReady>
class Queue {
 public:
  static MOIETY_DEVICE void init_barriers() {
#pragma unroll
    for (u32 index = 0; index < kQueueDepth; ++index) barrier_at(kReady, index).init(1);
  }

  // Writes the entry that the next `pop` reads. Called by a whole warp, whose lane r has that of block r.
  MOIETY_DEVICE void push(uint4 words) const {
    if (lane_index() < kCluster) {
      if constexpr (kCluster > 1) {
        ptx::send_to_block(shared_address(entry()), words, ready(), lane_index());
      } else {
        *entry() = words;
        ready().arrive();
      }
    }
    __syncwarp();
  }

  // Called by a whole warp.
  MOIETY_DEVICE uint4 pop() {
    ready().wait(count_ / kQueueDepth % 2);
    const uint4 words = lane_index() == 0 ? *entry() : uint4{};
    ++count_;
    return {first_lane(words.x), first_lane(words.y), first_lane(words.z), first_lane(words.w)};
  }

  MOIETY_DEVICE u32 popped() const { return count_; }

 private:
  MOIETY_DEVICE uint4* entry() const {
    return reinterpret_cast<uint4*>(shared_memory + kEntries) + count_ % kQueueDepth;
  }
  MOIETY_DEVICE ptx::Barrier ready() const { return barrier_at(kReady, count_ % kQueueDepth); }

  u32 count_ = 0;
};

}  // namespace moiety
