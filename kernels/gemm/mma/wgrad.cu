// A wgrad for SM75 and later: persistent, with four warps that each take a quarter of a tile.
//
// All warps have one role. Each step of rows has one barrier, which says both that the next stage of the ring
// has landed and that the last one has been read. Both operands lie across mma's depth, and ldmatrix turns
// them. Rows past a segment's end are zeros in both, and are never read.
#include "kernels/device/shared.cuh"
#include "kernels/gemm/mma/wgrad_plan.h"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/wgrad/task.cuh"

namespace moiety::wgrad {

using Shape = MmaTactic;
constexpr int kVectorLength = kVectorBytes / bytes_of(kSpec.input);
constexpr int kSteps = kBoxColumns / 16;  // of a warp, along each side

// [16 of m][8 of n]; see ptx::mma.
using Sums = float[kSteps][2 * kSteps][4];

// One thread's share of copying an operand: the same vector of every eighth row.
template <bool kGathered>
class Loader {
 public:
  // `offset` is the operand's, within a stage.
  MOIETY_DEVICE Loader(const Arguments& args, const Matrix& matrix, const Segment& segment, i32 first_column,
                       i32 columns, u32 offset)
      : matrix_(matrix), gather_(args.gather), end_(segment.first_row + segment.rows) {
    const int thread = ptx::fresh_thread_index();
    const int vector = thread % kRowVectors;
    const i32 column = first_column + vector * kVectorLength;
    row_ = segment.first_row + thread / kRowVectors;
    start_ =
        matrix.address(kSpec.input, 0, 0) + i64{lesser(column, columns - 1)} / kVectorLength * kVectorBytes;
    length_ = lesser(greater(columns - column, 0), int{kVectorLength});
    place_ = offset + vector / 8 * Shape::kBoxBytes + swizzled(thread / kRowVectors, vector % 8);
    find_sources();
  }

  MOIETY_DEVICE void start([[maybe_unused]] u32 stage) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int length = row_ + i * kPassRows < end_ ? length_ : 0;
      const char* const from = start_ + sources_[i] * matrix_.row_stride * bytes_of(kSpec.input);
#if __CUDA_ARCH__ >= 800
      ptx::copy_partial_vector(shared_at(place(stage, i)), from, length * bytes_of(kSpec.input));
#else
      held_[i] = ptx::read_partial_vector(from, length);
#endif
    }
    row_ += Shape::kDepth;
    find_sources();
  }

  MOIETY_DEVICE void finish([[maybe_unused]] u32 stage) const {
#if __CUDA_ARCH__ < 800
#pragma unroll
    for (int i = 0; i < kCopies; ++i) *reinterpret_cast<uint4*>(shared_memory + place(stage, i)) = held_[i];
#endif
  }

 private:
  static constexpr int kRowVectors = Shape::kTileM / kVectorLength;
  static constexpr int kPassRows = Shape::kThreads / kRowVectors;
  static constexpr int kCopies = Shape::kDepth / kPassRows;

  MOIETY_DEVICE u32 place(u32 stage, int copy) const {
    return stage + place_ + copy * kPassRows * kCacheLineBytes;
  }

  // A stage ahead, which hides the wait for a gather.
  MOIETY_DEVICE void find_sources() {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const i32 row = row_ + i * kPassRows;
      sources_[i] = row >= end_ ? 0 : kGathered ? gather_[row] : row;
    }
  }

  const Matrix& matrix_;
  const i32* gather_;
  const char* start_;
  i32 row_, end_;
  int length_;
  u32 place_;
  i32 sources_[kCopies];
#if __CUDA_ARCH__ < 800
  uint4 held_[kCopies];  // with no cp.async, a stage waits in registers while the previous one is multiplied
#endif
};

template <int kPending>
MOIETY_DEVICE void wait_for_stages() {
#if __CUDA_ARCH__ >= 800
  ptx::wait_for_copy_groups<kPending>();
#endif
  __syncthreads();
}

MOIETY_DEVICE void multiply_stage(Sums& sums, u32 stage, int warp) {
  const u32 lane = lane_index();
  const u32 a_place = stage + warp % 2 * Shape::kBoxBytes + swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
  const u32 b_place = stage + (2 + warp / 2) * Shape::kBoxBytes + swizzled(lane % 16, lane / 16);
#pragma unroll
  for (int k = 0; k < Shape::kDepth; k += 16) {
    ptx::Fragment a[kSteps], b[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      a[i] = ptx::load_fragment<true>(shared_at((a_place ^ 2 * i * kVectorBytes) + k * kCacheLineBytes));
      b[i] = ptx::load_fragment<true>(shared_at((b_place ^ 2 * i * kVectorBytes) + k * kCacheLineBytes));
    }
#pragma unroll
    for (int i = 0; i < 2 * kSteps * kSteps; ++i) {
      const int m = i % kSteps, n = i / kSteps;
      ptx::mma<kSpec.input>(sums[m][n], a[m], b[n / 2].matrices + n % 2 * 2);
    }
  }
}

// On return no thread is using shared memory, and no copy is in flight.
MOIETY_DEVICE void multiply(Sums& sums, const Arguments& args, const Task& task, int warp) {
  Loader<kGathers> a(args, args.a, task.segment, task.first_m, args.m, 0);
  Loader<false> b(args, args.b, task.segment, task.first_n, args.n, Shape::kStageBytes / 2);
  const auto finish = [&](u32 stage) {
    a.finish(stage);
    b.finish(stage);
#if __CUDA_ARCH__ >= 800
    ptx::commit_copies();
#endif
  };
  u32 current = 0, spare = 0;
#pragma unroll 1
  for (; spare + Shape::kStageBytes < kTactic.shared_bytes(); spare += Shape::kStageBytes) {
    a.start(spare);
    b.start(spare);
    finish(spare);
  }
#pragma unroll 1
  for (i32 rows = task.segment.rows; rows > 0; rows -= Shape::kDepth) {
    wait_for_stages<kTactic.stages - 2>();
    a.start(spare);
    b.start(spare);
    multiply_stage(sums, current, warp);
    finish(spare);
    spare = current;
    current = current + Shape::kStageBytes == kTactic.shared_bytes() ? 0 : current + Shape::kStageBytes;
  }
  wait_for_stages<0>();
}

extern "C" __global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    moiety_wgrad_mma(const __grid_constant__ Arguments args) {
  const int warp = warp_index();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (u32 number = blockIdx.x;; number = draw_for_block(args, *reinterpret_cast<u32*>(shared_memory))) {
    const Task task = task_of<Shape::kTileM, Shape::kTileN>(args, number);
    if (task.segment.group < 0) return;
    Sums sums = {};
    multiply(sums, args, task, warp);
    const int lane = ptx::fresh_thread_index() % kWarpSize;
#pragma unroll
    for (int step = 0; step < 2 * kSteps; ++step) {
      store_sums<4 * kSteps>(args, task, sums[step / 2][step % 2 * kSteps], [&](int i) {
        return int2{warp % 2 * kBoxColumns + step / 2 * 16 + i / 2 % 2 * 8 + lane / 4,
                    warp / 2 * kBoxColumns + (step % 2 * kSteps + i / 4) * 8 + lane % 4 * 2 + i % 2};
      });
    }
  }
}

}  // namespace moiety::wgrad
