// An FP8 wgrad for SM89 and later, whose operands are in bands: persistent, with eight warps that each take
// 32 lines of `a` by 64 of `b`.
//
// All warps have one role. Each band has one barrier, which says both that the next stage of the ring has
// landed and that the last one has been read.
#include "kernels/gemm/mma/wgrad_plan.h"
#include "kernels/ptx/mma.cuh"
#include "kernels/wgrad/bands.cuh"

namespace moiety::wgrad {

using Shape = MmaBandsTactic;
constexpr int kStepsM = 2, kStepsN = 4, kStepsK = kBandRows / 32;  // of a warp. The first two are 16 lines
constexpr int kWarpsM = Shape::kTileM / (16 * kStepsM);

// [16 of m][8 of n]; see ptx::mma.
using Sums = float[kStepsM][2 * kStepsN][4];

// A square lies in one piece, but for lines past the edge, which become zeros.
MOIETY_DEVICE void copy_square(u32 to, const Matrix& codes, i32 band, i32 first_line, i32 lines) {
  constexpr int kLineVectors = kBandRows / kVectorBytes, kPassLines = Shape::kThreads / kLineVectors;
  const int line = static_cast<int>(threadIdx.x) / kLineVectors,
            vector = static_cast<int>(threadIdx.x) % kLineVectors;
  const char* const matrix = static_cast<const char*>(codes.data) + i64{band} * lines * kBandRows;
#pragma unroll
  for (int pass = 0; pass < kFp8Block; pass += kPassLines) {
    const i32 own = first_line + pass + line;
    ptx::copy_vector(shared_at(to + swizzled(pass + line, vector)),
                     matrix + i64{lesser(own, lines - 1)} * kBandRows + vector * kVectorBytes, own >= lines);
  }
}

MOIETY_DEVICE void multiply_stage(Sums& sums, u32 stage, int first_m, int first_n) {
  const u32 lane = lane_index();
  ptx::Fragment a[kStepsM][kStepsK];
  float2 scales[kStepsM];
#pragma unroll
  for (int m = 0; m < kStepsM; ++m) {
    scales[m] = BandScales(stage + 2 * kSquareBytes).of(first_m + 16 * m, 0);
#pragma unroll
    for (int k = 0; k < kStepsK; ++k)
      a[m][k] = ptx::load_fragment<false>(
          shared_at(stage + swizzled(first_m + 16 * m + lane % 16, 2 * k + lane / 16)));
  }
#pragma unroll
  for (int n = 0; n < kStepsN; ++n) {
    float partial[kStepsM][2][4] = {};
#pragma unroll
    for (int k = 0; k < kStepsK; ++k) {
      const ptx::Fragment b = ptx::load_fragment<false>(
          shared_at(stage + kSquareBytes +
                    swizzled(first_n + 16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2)));
#pragma unroll
      for (int i = 0; i < 2 * kStepsM; ++i)
        ptx::mma_fp8<DType::e4m3, DType::e4m3>(partial[i / 2][i % 2], a[i / 2][k], b.matrices + i % 2 * 2);
    }
#pragma unroll
    for (int i = 0; i < 8 * kStepsM; ++i) {
      const int m = i / 8, half = i / 4 % 2;
      sums[m][2 * n + half][i % 4] += partial[m][half][i % 4] * (i % 4 < 2 ? scales[m].x : scales[m].y);
    }
  }
}

// On return no thread is using shared memory, and no copy is in flight.
MOIETY_DEVICE void multiply(Sums& sums, const Arguments& args, const Task& task, int first_m, int first_n) {
  const i32 first = first_band(args, task.segment), count = ceil_div(task.segment.rows, kBandRows);
  const auto stage_of = [](u32 step) { return step % kTactic.stages * Shape::kStageBytes; };
  const auto start = [&](i32 step) {
    if (step < count) {
      copy_square(stage_of(step), args.a, first + step, task.first_m, args.m);
      copy_square(stage_of(step) + kSquareBytes, args.b, first + step, task.first_n, args.n);
      if (warp_index() == 0)
        BandScales(stage_of(step) + 2 * kSquareBytes).start_copying(args, task, first + step, 1);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (i32 step = 0; step < kTactic.stages - 1; ++step) start(step);
#pragma unroll 1
  for (i32 step = 0; step < count; ++step) {
    ptx::wait_for_copy_groups<kTactic.stages - 2>();
    __syncthreads();
    start(step + kTactic.stages - 1);
    multiply_stage(sums, stage_of(step), first_m, first_n);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    moiety_wgrad_mma_bands(const __grid_constant__ Arguments args) {
  const int first_m = warp_index() % kWarpsM * 16 * kStepsM, first_n = warp_index() / kWarpsM * 16 * kStepsN;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (u32 number = blockIdx.x;; number = draw_for_block(args, *reinterpret_cast<u32*>(shared_memory))) {
    const Task task = task_of<Shape::kTileM, Shape::kTileN>(args, number);
    if (task.segment.group < 0) return;
    Sums sums = {};
    multiply(sums, args, task, first_m, first_n);
    const int lane = ptx::fresh_thread_index() % kWarpSize;
#pragma unroll
    for (int m = 0; m < kStepsM; ++m) {
      store_sums<8 * kStepsN>(args, task, sums[m][0], [&](int i) {
        return int2{first_m + 16 * m + i / 2 % 2 * 8 + lane / 4, first_n + i / 4 * 8 + lane % 4 * 2 + i % 2};
      });
    }
  }
}

}  // namespace moiety::wgrad
