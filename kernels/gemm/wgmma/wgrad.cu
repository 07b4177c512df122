// A wgrad for SM90: persistent and warp-specialised. Both operands lie across wgmma's depth, which it takes
// as they are.
//
//   warps 0 to 3     copy 16 rows of `a` each by cp.async, which can gather them
//   warp 0           also draws tasks, pushes them to the queue, and loads `b` by TMA
//   warpgroups 1, 2  each multiply 64 columns of `a` by all of `b`, and store the result
//
// A segment's odd rows come first, at the end of a stage that starts with zeros. TMA can clip a box at its
// start by a negative coordinate, but at its end only where the whole tensor ends.
#include "kernels/gemm/wgmma/wgrad_roles.cuh"

namespace moiety::wgrad {

// Of a segment's first stage. An empty segment has one stage, of nothing else.
MOIETY_DEVICE int leading_zeros(i32 rows) { return rows == 0 ? Shape::kDepth : -rows & (Shape::kDepth - 1); }

// A box at (row, -zeros) starts with that many rows of zeros, and goes on from `row`; see tma::encode_b.
MOIETY_DEVICE void load_b(const Arguments& args, const Task& task, const Stage& stage, i32 row, int zeros) {
  constexpr int kBoxes = Shape::kTileN / kBoxColumns;
  stage.full().arrive_and_expect(kBoxes * Shape::kBoxBytes);
#pragma unroll
  for (int turn = 0; turn < kBoxes; turn += kTactic.cluster) {
    const int box = turn + static_cast<int>(blockIdx.x) % kTactic.cluster;
    load_box_of_b(args, stage, (Shape::kConsumers + box) * Shape::kBoxBytes,
                  {task.first_n + box * kBoxColumns, -zeros, row + zeros, 0});
  }
}

MOIETY_DEVICE void load_task(const Arguments& args, const Task& task, Stage& stage, int warp) {
  load_stages(args, task, task.segment.first_row - leading_zeros(task.segment.rows), stage, warp,
              [&](i32 row) {
                if (warp == 0 && ptx::elect_one())
                  load_b(args, task, stage, row, greater(task.segment.first_row - row, 0));
              });
}

constexpr int kInstructionDepth = 16;

template <int kN>
MOIETY_DEVICE void start_product(Sums& sums, const Stage& stage, int consumer, int row, bool add) {
  const auto at = [&](int box) {
    return ptx::MatrixDescriptor::of(shared_at(box * Shape::kBoxBytes), kCacheLineBytes, Shape::kBoxBytes) +
           (stage.index() * Shape::stage_bytes() + row * kCacheLineBytes);
  };
  ptx::wgmma_across<kSpec.input, kN>(sums, at(consumer), at(Shape::kConsumers), add);
}

MOIETY_DEVICE void wait_for_rows(const Stage& stage) {
  stage.wait_until_full();
  ptx::fence_async_proxy();  // cp.async's writes are ordinary ones
}

template <int kN>
MOIETY_DEVICE void multiply(Sums& sums, Stage& stage, int consumer, i32 rows) {
  // Instructions that would see only zeros are left out, but for one that clears the sums of an empty group.
  const int first = lesser(leading_zeros(rows), Shape::kDepth - 1) / kInstructionDepth * kInstructionDepth;
  wait_for_rows(stage);
#pragma unroll 1
  for (int row = first; row < Shape::kDepth; row += kInstructionDepth) {
    ptx::wgmma_fence();
    start_product<kN>(sums, stage, consumer, row, row > first);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
  stage.release();
  stage.advance();

#pragma unroll 1
  for (; rows > Shape::kDepth; rows -= Shape::kDepth, stage.advance()) {
    wait_for_rows(stage);
    ptx::wgmma_fence();
#pragma unroll
    for (int row = 0; row < Shape::kDepth; row += kInstructionDepth)
      start_product<kN>(sums, stage, consumer, row, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    stage.release();
  }
}

extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
    moiety_wgrad_wgmma(const __grid_constant__ Arguments args) {
  constexpr Roles kRoles{
      .loader_warps = kWarpgroupWarps, .load_arrivals = 1 + kWarpgroupThreads, .loader_registers = 72};
  play<kRoles>(args);
}

}  // namespace moiety::wgrad
