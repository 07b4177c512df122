// An FP8 wgrad for SM90, whose operands are in bands: persistent and warp-specialised.
//
//   warp 0           draws tasks, pushes them to the queue, and loads a square of `a` and two of `b` by TMA
//   warp 1           copies their scales by cp.async
//   warpgroups 1, 2  each multiply 64 lines of `a` by one square of `b` after the other, and store the result
//
// While one consumer scales a square's sums, the other has the tensor cores. A thread needs only three scales
// for those, since `b` has one for a square: with one for each of its lines it would read 34.
#include "kernels/gemm/wgmma/wgrad_roles.cuh"
#include "kernels/wgrad/bands.cuh"

namespace moiety::wgrad {

constexpr int kSquares = Shape::kTileN / kFp8Block;  // of b
constexpr int kSquareSums = kFp8Block / 2;

MOIETY_DEVICE BandScales scales_of(const Stage& stage) {
  return BandScales(kTactic.scales() + stage.index() * kBandScaleBytes);
}

MOIETY_DEVICE void load_squares(const Arguments& args, const Task& task, const Stage& stage, i32 band) {
  stage.full().arrive_and_expect(Shape::stage_bytes());
  ptx::load_box(shared_at(stage.index() * Shape::stage_bytes()), args.a_map, int4{0, task.first_m, band, 0},
                stage.full(), ptx::CachePolicy::normal());
#pragma unroll
  for (int turn = 0; turn < kSquares; turn += kTactic.cluster) {
    const int square = turn + static_cast<int>(blockIdx.x) % kTactic.cluster;
    load_box_of_b(args, stage, (1 + square) * kSquareBytes, {0, task.first_n + square * kFp8Block, band, 0});
  }
}

MOIETY_DEVICE void load_task(const Arguments& args, const Task& task, Stage& stage, int warp) {
  i32 band = first_band(args, task.segment), rows = task.segment.rows;
#pragma unroll 1
  do {
    stage.wait_until_empty();
    if (warp > 0) {
      scales_of(stage).start_copying(args, task, band, kSquares);
      ptx::arrive_after_copies(stage.full());
    } else if (ptx::elect_one()) {
      load_squares(args, task, stage, band);
    }
    stage.advance();
    ++band;
    rows -= kBandRows;
  } while (rows > 0);
}

template <int kN>
MOIETY_DEVICE void multiply(Sums& sums, Stage& stage, int consumer, i32 rows) {
  const int first_m =
      consumer * kBoxColumns + static_cast<int>(threadIdx.x) / kWarpSize % kWarpgroupWarps * 16;
  const auto a = ptx::MatrixDescriptor::of(shared_at(consumer * Shape::kBoxBytes), kCacheLineBytes);
  const auto b = ptx::MatrixDescriptor::of(shared_at(kSquareBytes), kCacheLineBytes);
  float partial[kSquareSums] = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  do {
    const u32 offset = stage.index() * Shape::stage_bytes();
    stage.wait_until_full();
#pragma unroll
    for (int square = 0; square < kN / kFp8Block; ++square) {
      ptx::wgmma_fence();
      ptx::Wgmma<kFp8Block>::run<DType::e4m3, DType::e4m3, 2>(partial, a + offset,
                                                              b + (offset + square * kSquareBytes), false);
      ptx::wgmma_commit();
      const float2 scales = scales_of(stage).of(first_m, square);
      ptx::wgmma_wait<0>();
      if (square + 1 == kN / kFp8Block) stage.release();
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        ptx::pin(partial[i]);
        sums[square * kSquareSums + i] += partial[i] * (i / 2 % 2 == 0 ? scales.x : scales.y);
      }
    }
    stage.advance();
    rows -= kBandRows;
  } while (rows > 0);
}

extern "C" __global__ void __launch_bounds__(Shape::kThreads, 1)
    moiety_wgrad_wgmma_bands(const __grid_constant__ Arguments args) {
  constexpr Roles kRoles{.loader_warps = 2, .load_arrivals = 1 + kWarpSize, .loader_registers = 40};
  play<kRoles>(args);
}

}  // namespace moiety::wgrad
