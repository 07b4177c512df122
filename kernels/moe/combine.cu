// The weighted sum of each token's rows, in slot order. A warp takes one segment of one token's columns.
#include "configuration.h"  // generated: kSpec
#include "kernels/common/steps/moe_launch.h"
#include "kernels/device/elements.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/cache.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety {

constexpr int kLength = combine_segment(kSpec) / kWarpSize;
// Rows in flight for each thread. Most models' top-k then takes one round trip to memory.
constexpr int kBatch = 16 / bytes_of(kSpec.input);

// The rows were written moments ago, and many are still only in L2. Dropping them there saves their
// write-back. Lane j < kBatch holds row j, and the batch's segments are 32 lines in all.
MOIETY_DEVICE void discard(const CombineParams& p, i32 own_row, i32 first_column) {
  const i32 row = __shfl_sync(kAllLanes, own_row, lane_index() % kBatch);
  const i32 column = first_column + lane_index() / kBatch * (kCacheLineBytes / bytes_of(kSpec.input));
  __syncwarp();  // the other lanes read parts of this line
  if (row >= 0 && column < p.columns) ptx::discard_line(p.y.address(kSpec.input, row, column));
}

// A token, and the first column of one of its segments.
struct Task {
  i64 token;
  i32 first_column;

  static MOIETY_DEVICE Task of(const CombineParams& p, u64 index) {
    const u32 segments = ceil_div(p.columns, combine_segment(kSpec));
    return {static_cast<i64>(index / segments), static_cast<i32>(index % segments) * combine_segment(kSpec)};
  }
};

// Lane j reads slot `first` + j for the warp.
struct OwnSlot {
  i32 row = -1;
  float weight = 0;

  MOIETY_DEVICE OwnSlot(const CombineParams& p, i64 token, int first) {
    if (token >= p.tokens || lane_index() >= lesser(p.top_k - first, int{kBatch})) return;
    const i64 given_row = p.rows(token, first + lane_index());
    const float given_weight = p.weight(kSpec.weights, token, first + lane_index());
    if (given_row >= 0 && given_row < p.y_rows) row = static_cast<i32>(given_row), weight = given_weight;
  }
};

// `own` is of the token's first batch.
MOIETY_DEVICE void combine(const CombineParams& p, Task task, OwnSlot own) {
  const auto [token, first_column] = task;
  const i32 column = first_column + lane_index() * kLength;
  float sums[kLength] = {};
  for (int first = 0; first < p.top_k; first += kBatch) {
    const auto [own_row, own_weight] = own;
    own = {p, token, first + kBatch};
    Elements<kSpec.input, kLength> rows[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const i32 row = __shfl_sync(kAllLanes, own_row, j);
      if (row >= 0 && column < p.columns) rows[j].load(p.y, row, column);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float weight = __shfl_sync(kAllLanes, own_weight, j);
#pragma unroll
      for (int i = 0; i < kLength; ++i) sums[i] += weight * rows[j][i];
    }
    if (kSpec.vectorized && p.consumes_y) discard(p, own_row, first_column);
  }

  if (column >= p.columns) return;
  if constexpr (kSpec.addend != DType::none) {
    Elements<kSpec.addend, kLength> addend;
    addend.load(p.addend, token, column);
#pragma unroll
    for (int i = 0; i < kLength; ++i) sums[i] += addend[i];
  }
  Elements<kSpec.output, kLength>::store(p.out, token, column, sums);
}

extern "C" __global__ void __launch_bounds__(kRowKernelThreads)
    moiety_combine(const __grid_constant__ CombineParams p) {
  const Task task = Task::of(p, u64{blockIdx.x} * kRowKernelWarps + warp_index());
  ptx::allow_next_kernel();
  if (!p.only_y_pending) ptx::wait_for_previous_kernel();
  const OwnSlot own(p, task.token, 0);
  if (p.only_y_pending) ptx::wait_for_previous_kernel();
  if (task.token < p.tokens) combine(p, task, own);
}

extern "C" __global__ void __launch_bounds__(kCappedRowKernelThreads, 1)
    moiety_combine_capped(const __grid_constant__ CombineParams p) {
  const u32 warps = gridDim.x * kCappedRowKernelWarps;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (u64 index = blockIdx.x * kCappedRowKernelWarps + warp_index();; index += warps) {
    const Task task = Task::of(p, index);
    if (task.token >= p.tokens) return;
    combine(p, task, {p, task.token, 0});
  }
}

}  // namespace moiety
