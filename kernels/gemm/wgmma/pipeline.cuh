// The two channels between the roles of the wgmma kernel: the ring of stages and the queue of tiles.
#pragma once

#include "configuration.h"  // generated: kSpec and kTactic
#include "kernels/common/wgmma_plan.h"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/barrier.cuh"

namespace moiety::wgmma {

__device__ constexpr SharedPlan kShared = shared_plan(kSpec, kTactic);
constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpSize;
constexpr int kGatherWarps = kWarpgroupWarps - 1;
constexpr int kOutputBlocks = output_blocks(kSpec);
constexpr int kConsumerColumns = kOutputBlocks * kBlockRows;
constexpr int kStageDepth = stage_depth(kSpec);
constexpr bool kLoadsScales = kShared.scale_bytes > 0;
constexpr int kScaleWarps = kGatherWarps - 1;  // unless rows are gathered
constexpr int kSlices = greater(kTactic.slices, 2);
constexpr bool kPaired = kTactic.cluster == 2;

MOIETY_DEVICE ptx::Barrier barrier_at(u32 offset, u32 index) {
  return {shared_at(offset + index * kBarrierBytes)};
}
MOIETY_DEVICE u32 cluster_rank() { return blockIdx.x % kTactic.cluster; }

MOIETY_DEVICE u32 slice_offset(int consumer, int slice) {
  return kShared.staging + (consumer * kSlices + slice) * kShared.slice_bytes;
}

MOIETY_DEVICE void sync_consumer(int consumer) { ptx::sync_threads(1 + consumer, kWarpgroupThreads); }

MOIETY_DEVICE void sync_all_blocks_of_cluster() {
  if constexpr (kPaired) {
    ptx::sync_cluster();
  } else {
    __syncthreads();
  }
}

// A role's place in the ring. Every role visits every stage in the same order.
class Stage {
 public:
  static MOIETY_DEVICE void init_barriers(u32 index) {
    constexpr int kTokenArrivals =
        kSpec.gather ? kGatherWarps * kWarpSize : 1 + (kLoadsScales ? kScaleWarps * kWarpSize : 0);
    barrier_at(kShared.full, index).init(1 + kTokenArrivals);
    barrier_at(kShared.empty, index).init(kTactic.cluster * kTactic.consumers * kWarpgroupWarps);
  }

  MOIETY_DEVICE u32 offset() const { return index_ * kShared.stage_bytes; }
  MOIETY_DEVICE u32 weights() const { return shared_at(offset()); }
  MOIETY_DEVICE u32 tokens() const { return weights() + kShared.weight_bytes; }
  MOIETY_DEVICE u32 scales() const { return kShared.scales + index_ * kShared.scale_bytes; }  // an offset
  MOIETY_DEVICE ptx::Barrier full() const { return barrier_at(kShared.full, index_); }

  MOIETY_DEVICE void wait_until_full() const { full().wait(lap_); }
  MOIETY_DEVICE void wait_until_empty() const { empty().wait(lap_ ^ 1); }

  // Called by every consumer warp. Each block of a pair writes into both, so both are told.
  MOIETY_DEVICE void release() const {
    if constexpr (kLoadsScales || kSpec.form.is_packed()) __syncwarp();  // every lane reads those for itself
    if constexpr (kPaired) {
      if (lane_index() < kTactic.cluster) ptx::arrive_in_block(empty(), lane_index());
    } else {
      if (lane_index() == 0) empty().arrive();
    }
  }

  MOIETY_DEVICE void advance() {
    if (++index_ == kTactic.stages) {
      index_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  MOIETY_DEVICE ptx::Barrier empty() const { return barrier_at(kShared.empty, index_); }

  u32 index_ = 0, lap_ = 0;
};

// A role's place in the queue of tiles. Nothing tells the writer that an entry has been read, and nothing
// needs to: it loads a stage for every tile that it pushes, so the ring keeps it within `stages` tiles of all
// readers.
class TileQueue {
 public:
  static_assert(kTactic.stages < kQueueDepth);

  static MOIETY_DEVICE void init_barrier(u32 index) { barrier_at(kShared.tile_ready, index).init(1); }

  // Writes the entry that the next `pop` reads, in every block of the cluster. Called by a whole warp.
  MOIETY_DEVICE void push(const Tile& tile) const {
    const int rank = lane_index();
    if (rank < kTactic.cluster) {
      if constexpr (kPaired) {
        ptx::send_to_block(shared_address(entry()),
                           encode(share_of(tile, kTactic.cluster, rank, kTactic.token_step())), ready(),
                           rank);
      } else {
        *entry() = encode(tile);
        ready().arrive();
      }
    }
    __syncwarp();
  }

  // Called by a whole warp.
  MOIETY_DEVICE Tile pop() {
    ready().wait(count_ / kQueueDepth % 2);
    const uint4 words = lane_index() == 0 ? *entry() : uint4{};
    ++count_;
    return decode({first_lane(words.x), first_lane(words.y), first_lane(words.z), first_lane(words.w)});
  }

 private:
  static MOIETY_DEVICE uint4 encode(const Tile& tile) {
    return make_uint4(tile.group, tile.first_row, tile.first_column, tile.rows | u32{tile.sole_reader} << 16);
  }

  static MOIETY_DEVICE Tile decode(uint4 words) {
    return {static_cast<i32>(words.x), static_cast<i32>(words.y), static_cast<i32>(words.z),
            static_cast<u16>(words.w), words.w >> 16 != 0};
  }

  MOIETY_DEVICE uint4* entry() const {
    return reinterpret_cast<uint4*>(shared_memory + kShared.tiles) + count_ % kQueueDepth;
  }
  MOIETY_DEVICE ptx::Barrier ready() const { return barrier_at(kShared.tile_ready, count_ % kQueueDepth); }

  u32 count_ = 0;
};

}  // namespace moiety::wgmma
