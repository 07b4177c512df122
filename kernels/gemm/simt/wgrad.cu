// A wgrad on CUDA cores, for any card, element type, strides and alignment.
//
// All threads have one role. For each step of rows they read single elements into registers, and multiply
// the previous step out of shared memory meanwhile.
#include "kernels/gemm/simt/wgrad_plan.h"
#include "kernels/wgrad/task.cuh"

namespace moiety::wgrad {

using Shape = SimtTactic;
constexpr int kOwn = 4;  // a thread's sums are this many along each side
constexpr int kSide = Shape::kTileM / kOwn;
static_assert(Shape::kTileM == Shape::kTileN && Shape::kDepth == kSide && kSide * kSide == Shape::kThreads);

struct alignas(kVectorBytes) Stage {
  float rows[Shape::kDepth][Shape::kPitch];
};
extern __shared__ Stage stages[];  // of a, and of b

// One thread's share of reading an operand: four columns of one row. Neighbouring threads go along whichever
// dimension is closer in memory.
class Reader {
 public:
  MOIETY_DEVICE Reader(const Matrix& matrix, const i32* gather, i32 first_column, i32 columns)
      : matrix_(matrix), gather_(gather), columns_(columns) {
    const bool along_rows = llabs(matrix.column_stride) <= llabs(matrix.row_stride);
    const int fast = static_cast<int>(threadIdx.x) % kSide, slow = static_cast<int>(threadIdx.x) / kSide;
    own_row_ = along_rows ? slow : fast;
    own_place_ = along_rows ? fast : slow;
    own_column_ = first_column + own_place_;
  }

  MOIETY_DEVICE void read(i32 first_row, i32 end) {
    const i32 row = first_row + own_row_;
    const i32 source = gather_ != nullptr && row < end ? gather_[row] : row;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const i32 column = own_column_ + i * kSide;
      values_[i] = row < end && column < columns_ ? matrix_.load(kSpec.input, source, column) : 0;
    }
  }

  MOIETY_DEVICE void write(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) stage.rows[own_row_][own_place_ + i * kSide] = values_[i];
  }

 private:
  const Matrix& matrix_;
  const i32* gather_;
  i32 columns_, own_column_;
  int own_row_, own_place_;
  float values_[kOwn] = {};
};

MOIETY_DEVICE void run(const Arguments& args, const Task& task) {
  const int own_m = static_cast<int>(threadIdx.x) / kSide * kOwn,
            own_n = static_cast<int>(threadIdx.x) % kSide * kOwn;
  const i32 end = task.segment.first_row + task.segment.rows;
  Reader a(args.a, kGathers ? args.gather : nullptr, task.first_m, args.m),
      b(args.b, nullptr, task.first_n, args.n);
  float sums[kOwn * kOwn] = {};
  a.read(task.segment.first_row, end);
  b.read(task.segment.first_row, end);
  for (i32 row = task.segment.first_row; row < end; row += Shape::kDepth) {
    a.write(stages[0]);
    b.write(stages[1]);
    __syncthreads();
    a.read(row + Shape::kDepth, end);
    b.read(row + Shape::kDepth, end);
#pragma unroll
    for (int k = 0; k < Shape::kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i)
        sums[i] += stages[0].rows[k][own_m + i / kOwn] * stages[1].rows[k][own_n + i % kOwn];
    }
    __syncthreads();
  }
  store_sums<kOwn * kOwn>(args, task, sums, [&](int i) { return int2{own_m + i / kOwn, own_n + i % kOwn}; });
}

extern "C" __global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm)
    moiety_wgrad_simt(const __grid_constant__ Arguments args) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (u32 number = blockIdx.x;; number = draw_for_block(args, *reinterpret_cast<u32*>(stages))) {
    const Task task = task_of<Shape::kTileM, Shape::kTileN>(args, number);
    if (task.segment.group < 0) return;
    run(args, task);
  }
}

}  // namespace moiety::wgrad
