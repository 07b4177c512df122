// The two channels between the roles of the wgmma kernel: the ring of stages and the queue of tiles.
#pragma once

#include "configuration.h"  // generated: kSpec and kTactic
#include "kernels/gemm/tile_queue.cuh"
#include "kernels/gemm/wgmma/plan.h"

namespace moiety::wgmma {

__device__ constexpr SharedPlan kShared = shared_plan(kSpec, kTactic);
constexpr int kGatherWarps = kWarpgroupWarps - 1;
constexpr int kOutputBlocks = output_blocks(kSpec);
constexpr int kConsumerColumns = kOutputBlocks * kBlockRows;
constexpr int kWarpStride = warp_stride(kSpec), kBlockStride = block_stride(kSpec);
constexpr int kStageDepth = stage_depth(kSpec);
constexpr bool kLoadsScales = kShared.scale_bytes > 0;
constexpr int kScaleWarps = kGatherWarps - 1;  // unless rows are gathered
constexpr int kSlices = greater(kTactic.slices, 2);
constexpr int kTokenParts = kTactic.token_parts();
constexpr int kKParts = kTactic.k_parts();
constexpr bool kPaired = kTokenParts == 2;

// Which of a tile's parts is this block's.
MOIETY_DEVICE u32 token_part() { return blockIdx.x % kTokenParts; }
MOIETY_DEVICE u32 k_part() { return blockIdx.x % kKParts; }

// A block's part of K. Parts are equally long and none is empty, so the last ones may read zeros past its
// end.
struct OwnK {
  i32 first, end;

  static MOIETY_DEVICE OwnK of(const GemmParams& p) {
    if constexpr (kKParts == 1) return {0, p.k};
    const i32 length = ceil_div(p.k, kKParts * kStageDepth) * kStageDepth;
    const i32 first = static_cast<i32>(k_part()) * length;
    return {first, first + length};
  }
};

MOIETY_DEVICE void sync_all_consumers() {
  constexpr u32 kBarrier = 3;  // after those of sync_consumer
  ptx::sync_threads(kBarrier, kTactic.consumers * kWarpgroupThreads);
}

MOIETY_DEVICE u32 slice_offset(int consumer, int slice) {
  return kShared.staging + (consumer * kSlices + slice) * kShared.slice_bytes;
}

// Every lane reads scales for itself. One could arrive for all after a __syncwarp, but that is no faster, and
// racecheck does not follow it.
class Stage : public RingPlace<kTactic.stages, kTokenParts, kShared.full, kShared.empty, kLoadsScales> {
 public:
  static MOIETY_DEVICE void init_barriers() {
    constexpr int kTokenArrivals =
        kSpec.gather ? kGatherWarps * kWarpSize : 1 + (kLoadsScales ? kScaleWarps * kWarpSize : 0);
    RingPlace::init_barriers(1 + kTokenArrivals, kTactic.consumers);
  }

  MOIETY_DEVICE u32 offset() const { return index() * kShared.stage_bytes; }
  MOIETY_DEVICE u32 weights() const { return shared_at(offset()); }
  MOIETY_DEVICE u32 tokens() const { return weights() + kShared.weight_bytes; }
  MOIETY_DEVICE u32 scales() const { return kShared.scales + index() * kShared.scale_bytes; }  // an offset

  MOIETY_DEVICE Stage previous() const {
    Stage before = *this;
    before.retreat();
    return before;
  }

  MOIETY_DEVICE void release() const {
    if constexpr (kSpec.form.is_packed() || kSpec.transposed)
      __syncwarp();  // every lane reads codes for itself
    RingPlace::release();
  }
};

using TileQueue = QueueOfTiles<kTokenParts, kShared.tiles, kShared.tile_ready>;

}  // namespace moiety::wgmma
