// The roles of a wgmma wgrad, whatever its operands. Each kernel defines `load_task` and `multiply`.
//
// Every role pops every task, and walks the same ring of stages. In a cluster of two, block 0 draws for both.
// They lie side by side along m, and each loads half of `b` into both.
#pragma once

#include "kernels/gemm/wgmma/wgrad_store.cuh"
#include "kernels/ptx/registers.cuh"
#include "kernels/wgrad/producer.cuh"

namespace moiety::wgrad {

// Beside bands, every lane reads scales for itself.
using Stage = RingPlace<kTactic.stages, kTactic.cluster, kTactic.full(), kTactic.empty(), kTactic.in_bands>;

struct Roles {
  int loader_warps;
  int load_arrivals;  // that fill a stage
  int loader_registers;
};

// Called by each loader warp.
MOIETY_DEVICE void load_task(const Arguments& args, const Task& task, Stage& stage, int warp);

// The sums of a consumer's part of a segment, for the first `kN` columns of its tile.
template <int kN>
MOIETY_DEVICE void multiply(Sums& sums, Stage& stage, int consumer, i32 rows);

// To `offset` in the stage, in both blocks of a pair.
MOIETY_DEVICE void load_box_of_b(const Arguments& args, const Stage& stage, u32 offset, int4 at) {
  const u32 to = shared_at(stage.index() * Shape::stage_bytes() + offset);
  if constexpr (kTactic.cluster > 1) {
    ptx::multicast_box(to, args.b_map, at, stage.full(), ptx::CachePolicy::normal(), 0b11);
  } else {
    ptx::load_box(to, args.b_map, at, stage.full(), ptx::CachePolicy::normal());
  }
}

// Consumers need not wait for the previous kernel: they touch global memory only after a loader has.
MOIETY_DEVICE void consume(const Arguments& args, int consumer) {
  TaskQueue queue;
  Stage stage;
  Store store(consumer);
  Sums sums = {};
  for (Task task = queue.pop(); task.segment.group >= 0; task = queue.pop()) {
    if (task.first_n + Shape::kTileN / 2 >= args.n) {
      multiply<Shape::kTileN / 2>(sums, stage, consumer, task.segment.rows);
    } else {
      multiply<Shape::kTileN>(sums, stage, consumer, task.segment.rows);
    }
#pragma unroll
    for (float& sum : sums) ptx::pin(sum);
    task.first_m += consumer * kBoxColumns;
    if (task.first_m < args.m) store.store(args, task, sums);
  }
  Store::drain();
}

template <Roles kRoles>
MOIETY_DEVICE void play(const Arguments& args) {
  constexpr int kConsumerRegisters =
      ptx::grown_registers(Shape::kEvenRegisters, kRoles.loader_registers, Shape::kConsumers);
  if (threadIdx.x == 0) {
    Stage::init_barriers(kRoles.load_arrivals, Shape::kConsumers);
    TaskQueue::init_barriers();
  }
  if (threadIdx.x == kWarpSize) {
    ptx::prefetch(args.b_map);
    if (kTactic.in_bands) ptx::prefetch(args.a_map);
    if (kTactic.slices > 0) ptx::prefetch(args.out_map);
  }
  ptx::fence_async_proxy();
  sync_all_blocks<kTactic.cluster>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kRoles.loader_registers>();
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (warp < kRoles.loader_warps) produce<Stage>(args, warp);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(args, warp / kWarpgroupWarps - 1);
  }
  // A block's barriers must outlive its partner's arrivals on them.
  if constexpr (kTactic.cluster > 1) ptx::sync_cluster();
}

}  // namespace moiety::wgrad
