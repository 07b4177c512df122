// Dequantizes weights. A warp takes the 8 rows by 128 columns of a packed unit. Four lanes share a row, and
// take its runs in turn, so that each store fills whole sectors and a lane finds its row's scales once.
//
// Of sorted weights a block takes a window of out. It decodes those rows as they lie, and scatters the values
// to their columns in shared memory.
#include "kernels/common/formats/dequantize.h"
#include "kernels/device/elements.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/device/tasks.cuh"
#include "kernels/quant/dequantize_plan.h"

namespace moiety::dequantize {

constexpr i32 kStep = packed::kRowLanes * kRun;  // the columns between a lane's runs
constexpr int kRuns = packed::kDepth / kStep;

MOIETY_DEVICE bool takes_vectors(const Matrix& out, DType type) {
  const u64 row_bytes = out.row_stride * bytes_of(type);
  return out.column_stride == 1 && (reinterpret_cast<u64>(out.data) | row_bytes) % kVectorBytes == 0;
}

MOIETY_DEVICE Run decoded(DType type, const Words& words, Affine affine) {
  switch (type) {
    case DType::e4m3: return words.decoded<DType::e4m3>(affine);
    case DType::e5m2: return words.decoded<DType::e5m2>(affine);
    case DType::e2m1x2: return words.decoded<DType::e2m1x2>(affine);
    case DType::int8: return words.decoded<DType::int8>(affine);
    case DType::uint8: return words.decoded<DType::uint8>(affine);
    case DType::int4x2: return words.decoded<DType::int4x2>(affine);
    default: return words.decoded<DType::uint4x2>(affine);
  }
}

MOIETY_DEVICE void store(DType type, const Matrix& out, i32 row, i32 column, const Run& run) {
  switch (type) {
    case DType::bf16: return Elements<DType::bf16, kRun>::store(out, row, column, run.values);
    case DType::fp16: return Elements<DType::fp16, kRun>::store(out, row, column, run.values);
    default: return Elements<DType::fp32, kRun>::store(out, row, column, run.values);
  }
}

// `first` is the column of the lane's first run.
MOIETY_DEVICE void convert_runs(const Params& p, i32 expert, i32 row, i32 first) {
  const Matrix codes = p.codes.matrix(DType::uint8, expert);
  const Matrix out = p.out.matrix(p.output, expert - p.first_expert);
  const bool by_words = has_words(p, codes) && takes_vectors(out, p.output);
  const int whole = by_words ? lesser((p.k - first + kStep - kRun) / kStep, int{kRuns}) : 0;

  if (whole > 0) {
    // The codes are all in flight while the scales are found.
    Words words[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) words[i].load(p, codes, row, first + lesser(i, whole - 1) * kStep);
    const RowScales scales(p.scales, expert, row);
    const bool varies = p.form.scales != DType::none && p.form.group < packed::kDepth;
    Affine affine;
#pragma unroll 1
    for (int i = 0; i < whole; ++i) {
      const i32 column = first + i * kStep;
      if (i == 0 || varies) affine = scales.at(p.unit(), codes, row, column);
      store(p.output, out, row, column, decoded(p.codes_type, words[0], affine));
#pragma unroll
      for (int next = 1; next < kRuns; ++next) words[next - 1] = words[next];
    }
  }
#pragma unroll 1
  for (i32 column = first + whole * kStep; column < lesser(first + kRuns * kStep, p.k); column += kStep)
    by_elements(p, codes, expert, row, column, lesser(column + kRun, p.k));
}

// Some rows and columns of an expert.
struct Window {
  i32 expert, first_row, first_column;
  u32 rows, columns;

  MOIETY_DEVICE Matrix staged() const { return {shared_memory, round_up<u32>(columns, kRun), 1}; }
};

MOIETY_DEVICE void scatter(const Params& p, const Window& window) {
  const Matrix codes = p.codes.matrix(DType::uint8, window.expert);
  const auto* const order = reinterpret_cast<const uint4*>(p.scales.order.column_of_place(window.expert));
  const u32 runs = p.scales.order.places / kRun;
#pragma unroll 1
  for (u32 task = threadIdx.x; task < window.rows * runs; task += kThreads) {
    const i32 row = window.first_row + static_cast<i32>(task / runs),
              place = static_cast<i32>(task % runs) * kRun;
    const uint4 vector = order[task % runs];
    const u32 entries[] = {vector.x, vector.y, vector.z, vector.w};
    Words words;
    words.load(p, codes, row, place);
    const Run run =
        decoded(p.codes_type, words, RowScales(p.scales, window.expert, row).at(p.unit(), codes, row, place));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const u32 column =
          ColumnOrder::index_in(static_cast<ColumnOrder::Entry>(entries[i / 2] >> i % 2 * 16)) -
          window.first_column;
      if (column < window.columns) window.staged().store(p.output, task / runs, column, run.values[i]);
    }
  }
}

// Copies the columns from `first` on that make whole units. Returns where they stop.
template <class Unit>
MOIETY_DEVICE u32 copy_out(const Params& p, const Window& window, const Matrix& out, u32 first) {
  const u32 length = sizeof(Unit) / bytes_of(p.output), units = (window.columns - first) / length;
#pragma unroll 1
  for (u32 task = threadIdx.x; task < window.rows * units; task += kThreads) {
    const u32 row = task / units, column = first + task % units * length;
    *reinterpret_cast<Unit*>(out.address(p.output, window.first_row + row, window.first_column + column)) =
        *reinterpret_cast<const Unit*>(window.staged().address(p.output, row, column));
  }
  return first + units * length;
}

MOIETY_DEVICE void convert_sorted(const Params& p) {
  const u32 room = kWindowBytes / bytes_of(p.output);
  const u32 width = lesser(round_up<u32>(p.k, kRun), room), height = lesser<u32>(room / width, packed::kRows);
  const u32 across = ceil_div<u32>(p.k, width), down = ceil_div<u32>(p.n, height);
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (u64 task = blockIdx.x; task < u64{across} * down * p.experts; task += gridDim.x) {
    const auto expert = static_cast<i32>(task / across / down);
    const auto row = static_cast<i32>(task / across % down * height),
               column = static_cast<i32>(task % across * width);
    const Window window{p.first_expert + expert, row, column, lesser<u32>(p.n - row, height),
                        lesser<u32>(p.k - column, width)};
    scatter(p, window);
    __syncthreads();
    const Matrix out = p.out.matrix(p.output, expert);
    const u32 rest = takes_vectors(out, p.output) ? copy_out<uint4>(p, window, out, 0) : 0;
    p.output == DType::fp32 ? copy_out<u32>(p, window, out, rest) : copy_out<u16>(p, window, out, rest);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    moiety_dequantize(const __grid_constant__ Params p) {
  if (p.form.sorted) return convert_sorted(p);
  const u32 strips = ceil_div(p.n, packed::kRows);
  const u32 depth = ceil_div(p.k, packed::kDepth);
  for_each_warp_task(u64{depth} * strips * p.experts, [&](u64 unit) {
    const u64 strip = unit / depth;
    const i32 row = static_cast<i32>(strip % strips) * packed::kRows + lane_index() / packed::kRowLanes;
    const i32 column =
        static_cast<i32>(unit % depth) * packed::kDepth + lane_index() % packed::kRowLanes * kRun;
    if (row < p.n && column < p.k)
      convert_runs(p, p.first_expert + static_cast<i32>(strip / strips), row, column);
  });
}

}  // namespace moiety::dequantize
