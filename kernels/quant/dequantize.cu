// Dequantizes weights. A warp takes the 8 rows by 128 columns of a packed unit. Four lanes share a row, and
// take its runs in turn, so that each store fills whole sectors and a lane finds its row's scales once.
#include "kernels/common/formats/dequantize.h"
#include "kernels/device/elements.cuh"
#include "kernels/device/tasks.cuh"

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

// The columns of a run of sorted weights lie anywhere in their row, each under a scale of its own. Those
// loads mostly come from L1, since the neighbouring warps read the same strip.
MOIETY_DEVICE Run gathered(const Params& p, const Matrix& codes, i32 expert, i32 row, i32 column) {
  const RowScales scales(p.scales, expert, row);
  Run run{};
#pragma unroll 1
  for (int i = 0; i < kRun; ++i) {
#pragma unroll
    for (int next = 1; next < kRun; ++next) run.values[next - 1] = run.values[next];
    run.values[kRun - 1] = scales.weight(p.unit(), codes, row, column + i);
  }
  return run;
}

// `first` is the column of the lane's first run.
MOIETY_DEVICE void convert_runs(const Params& p, i32 expert, i32 row, i32 first) {
  const Matrix codes = p.codes.matrix(DType::uint8, expert);
  const Matrix out = p.out.matrix(p.output, expert - p.first_expert);
  const bool by_words = has_words(p, codes) && takes_vectors(out, p.output);
  const int whole = by_words ? lesser((p.k - first + kStep - kRun) / kStep, int{kRuns}) : 0;

  if (p.form.sorted) {
#pragma unroll 1
    for (i32 column = first; column < first + whole * kStep; column += kStep)
      store(p.output, out, row, column, gathered(p, codes, expert, row, column));
  } else if (whole > 0) {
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

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    moiety_dequantize(const __grid_constant__ Params p) {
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
