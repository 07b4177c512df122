// Finishes each slot's sum. A thread takes a slot, or a warp does if there is a dot product to add.
#include "configuration.h"  // generated: kSpec
#include "kernels/common/steps/moe_launch.h"
#include "kernels/device/elements.cuh"
#include "kernels/device/groups.cuh"
#include "kernels/device/tasks.cuh"

namespace moiety {

template <DType kLeft, DType kRight>
MOIETY_DEVICE float dot(const RowSumParams& p, i32 left_row, i32 right_row) {
  constexpr int kLength = kSpec.vectorized ? kSumVector : 1;
  float sum = 0;
#pragma unroll 2
  for (i32 column = lane_index() * kLength; column < p.columns; column += kWarpSize * kLength) {
    Elements<kLeft, kLength> left;
    Elements<kRight, kLength> right;
    left.load(p.left, left_row, column);
    right.load(p.right, right_row, column);
#pragma unroll
    for (int i = 0; i < kLength; ++i) sum += left[i] * right[i];
  }
  return sum_of_lanes(sum);
}

template <bool kHasDot>
MOIETY_DEVICE void finish(const RowSumParams& p, i32 task) {
  const i32 used_rows = p.row_of_slot == nullptr ? end_of_first(p.grouping(), p.slots.experts) : 0;
  if constexpr (kHasDot) {
    const i32 row = p.row_of(task, used_rows);
    const i32 right_row = p.right_row(task, row);
    const float product =
        right_row >= 0 ? dot<kSpec.left, kSpec.right>(p, task / p.slots.top_k, right_row) : 0;
    if (lane_index() == 0) p.finish(task, row, product);
  } else {
    const i32 slot = task * kWarpSize + lane_index();
    if (slot < p.slot_count()) p.finish(slot, p.row_of(slot, used_rows), 0);
  }
}

extern "C" __global__ void __launch_bounds__(kCappedRowKernelThreads, 1)
    moiety_row_sums(const __grid_constant__ RowSumParams p) {
  for_each_warp_task(row_sum_tasks(kSpec, p.slot_count()),
                     [&](u64 task) { finish<kSpec.has_dot()>(p, static_cast<i32>(task)); });
}

}  // namespace moiety
