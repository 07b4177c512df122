// The producer role of the wgmma wgrad, and its two channels.
#pragma once

#include "kernels/device/channels.cuh"
#include "kernels/gemm/wgmma/wgrad_plan.h"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/wgrad/task.cuh"

namespace moiety::wgrad {

using Shape = WgmmaTactic;
using Stage = RingPlace<kTactic.stages, kTactic.cluster, kTactic.full(), kTactic.empty()>;

// A task travels as one vector. Its group and its partial fit in 16 bits each, and its place in 32.
class TaskQueue : Queue<kTactic.cluster, kTactic.tasks(), kTactic.task_ready()> {
 public:
  using Queue::init_barriers;

  // `task` is the whole cluster's. Called by a whole warp.
  MOIETY_DEVICE void push(const Task& task) const {
    const auto& [first_row, rows, group, partial] = task.segment;
    const u32 tile_m = task.first_m / Shape::kTileM + lane_index(), tile_n = task.first_n / Shape::kTileN;
    Queue::push(make_uint4(first_row, rows, static_cast<u16>(group) | static_cast<u32>(partial) << 16,
                           tile_m | tile_n << 16));
  }

  MOIETY_DEVICE Task pop() {
    const uint4 words = Queue::pop();
    return {{static_cast<i32>(words.x), static_cast<i32>(words.y), static_cast<short>(words.z),
             static_cast<i32>(words.z) >> 16},
            static_cast<u16>(words.w) * Shape::kTileM,
            static_cast<i32>(words.w >> 16) * Shape::kTileN};
  }
};

// Of a segment's first stage. An empty segment has one stage, of nothing else.
MOIETY_DEVICE int leading_zeros(i32 rows) { return rows == 0 ? Shape::kDepth : -rows & (Shape::kDepth - 1); }

// The map has two dimensions of rows, [rows, kDepth], with the same stride. A box at (row, -zeros) starts
// with that many rows of zeros, and goes on from `row`.
MOIETY_DEVICE void load_b(const Arguments& args, const Task& task, const Stage& stage, i32 row, int zeros) {
  constexpr int kBoxes = Shape::kTileN / kBoxColumns;
  stage.full().arrive_and_expect(kBoxes * Shape::kBoxBytes);
#pragma unroll
  for (int turn = 0; turn < kBoxes; turn += kTactic.cluster) {
    const int box = turn + static_cast<int>(blockIdx.x) % kTactic.cluster;
    const u32 to =
        shared_at(stage.index() * Shape::kStageBytes + (Shape::kConsumers + box) * Shape::kBoxBytes);
    const int4 at{task.first_n + box * kBoxColumns, -zeros, row + zeros, 0};
    if constexpr (kTactic.cluster > 1) {
      ptx::multicast_box(to, args.b_map, at, stage.full(), ptx::CachePolicy::normal(), 0b11);
    } else {
      ptx::load_box(to, args.b_map, at, stage.full(), ptx::CachePolicy::normal());
    }
  }
}

// Half a warp copies a row. Each lane finds the source of one of the warp's rows, a stage ahead.
MOIETY_DEVICE void load_task(const Arguments& args, const Task& task, Stage& stage, int warp) {
  constexpr int kWarpRows = Shape::kDepth / kWarpgroupWarps, kCopies = kWarpRows / 2;
  const auto [first_row, rows, group, partial] = task.segment;
  const int vector = lane_index() % kWarpRows, half = lane_index() / kWarpRows;
  const i32 column = task.first_m + vector * (kVectorBytes / bytes_of(kSpec.input));
  const char* const start = args.a.address(kSpec.input, 0, 0) + i64{column} * bytes_of(kSpec.input);
  const auto source_at = [&](i32 stage_row) {
    const i32 row = stage_row + warp * kWarpRows + vector;
    return row < first_row || row >= first_row + rows ? -1 : kGathers ? args.gather[row] : row;
  };

  i32 row = first_row - leading_zeros(rows);
  i32 next_source = source_at(row);
#pragma unroll 1
  do {
    const i32 own_source = next_source;
    next_source = source_at(row + Shape::kDepth);
    i32 sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources[i] = __shfl_sync(kAllLanes, own_source, 2 * i + half);
    stage.wait_until_empty();
    if (warp == 0 && ptx::elect_one()) load_b(args, task, stage, row, greater(first_row - row, 0));
    const u32 box = shared_at(stage.index() * Shape::kStageBytes + vector / 8 * Shape::kBoxBytes +
                              warp * kWarpRows * kCacheLineBytes);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      ptx::copy_vector(box + swizzled(2 * i + half, vector % 8),
                       start + sources[i] * args.a.row_stride * bytes_of(kSpec.input),
                       sources[i] < 0 || column >= args.m);
    }
    ptx::arrive_after_copies(stage.full());
    stage.advance();
    row += Shape::kDepth;
  } while (row < first_row + rows);
}

// A cluster's first task has its own number. The next is drawn as this one starts, which hides the round
// trip.
MOIETY_DEVICE void produce(const Arguments& args, int warp) {
  TaskQueue queue;
  Stage stage;
  const bool leads = warp == 0 && blockIdx.x % kTactic.cluster == 0;
  u32 number = blockIdx.x / kTactic.cluster;
  for (;;) {
    if (leads) {
      queue.push(task_of<Shape::kTileM * kTactic.cluster, Shape::kTileN>(args, first_lane(number)));
      if (lane_index() == 0) number = gridDim.x / kTactic.cluster + atomicAdd(&args.counts->tiles_drawn, 1);
    }
    const Task task = queue.pop();
    if (task.segment.group < 0) break;
    load_task(args, task, stage, warp);
  }
  ptx::wait_for_copies();
}

}  // namespace moiety::wgrad
