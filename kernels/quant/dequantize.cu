// Dequantizes weights. A warp takes the 8 rows by 128 columns of a packed unit, two rows at a time, so it
// stores whole cache lines.
#include "kernels/common/dequantize.h"

#include "kernels/device/elements.cuh"
#include "kernels/device/tasks.cuh"

namespace moiety::dequantize {

constexpr int kRunsPerRow = packed::kDepth / kRun;
constexpr int kRowsAtOnce = kWarpSize / kRunsPerRow;

// A lane's first run.
struct Place {
  i32 expert, row, column;
};

MOIETY_DEVICE bool takes_vectors(const Matrix& out, DType type) {
  const u64 row_bytes = out.row_stride * bytes_of(type);
  return out.column_stride == 1 && (reinterpret_cast<u64>(out.data) | row_bytes) % kVectorBytes == 0;
}

template <DType kCodes>
MOIETY_DEVICE void by_words(const Params& p, const Matrix& codes, const Matrix& out, Place at) {
  // Every load comes before the first store, which might alias it.
  Run runs[packed::kRows / kRowsAtOnce];
#pragma unroll
  for (int i = 0; i < packed::kRows / kRowsAtOnce; ++i)
    runs[i] = decode_words<kCodes>(p, codes, at.expert, lesser(at.row + i * kRowsAtOnce, p.n - 1), at.column);
#pragma unroll
  for (int i = 0; i < packed::kRows / kRowsAtOnce; ++i) {
    const i32 row = at.row + i * kRowsAtOnce;
    if (row >= p.n) return;
    switch (p.output) {
      case DType::bf16: Elements<DType::bf16, kRun>::store(out, row, at.column, runs[i].values); break;
      case DType::fp16: Elements<DType::fp16, kRun>::store(out, row, at.column, runs[i].values); break;
      default: Elements<DType::fp32, kRun>::store(out, row, at.column, runs[i].values);
    }
  }
}

MOIETY_DEVICE void run(const Params& p, Place at) {
  const Matrix codes = p.codes.matrix(DType::uint8, at.expert);
  const Matrix out = p.out.matrix(p.output, at.expert - p.first_expert);
  if (at.column + kRun <= p.k && has_words(p, codes) && takes_vectors(out, p.output)) {
    switch (p.codes_type) {
      case DType::e4m3: return by_words<DType::e4m3>(p, codes, out, at);
      case DType::e5m2: return by_words<DType::e5m2>(p, codes, out, at);
      case DType::e2m1x2: return by_words<DType::e2m1x2>(p, codes, out, at);
      case DType::int8: return by_words<DType::int8>(p, codes, out, at);
      case DType::uint8: return by_words<DType::uint8>(p, codes, out, at);
      case DType::int4x2: return by_words<DType::int4x2>(p, codes, out, at);
      default: return by_words<DType::uint4x2>(p, codes, out, at);
    }
  }
  const i32 end_row = lesser(round_up(at.row + 1, packed::kRows), p.n);
#pragma unroll 1
  for (i32 row = at.row; row < end_row; row += kRowsAtOnce)
    by_elements(p, codes, at.expert, row, at.column, lesser(at.column + kRun, p.k));
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    moiety_dequantize(const __grid_constant__ Params p) {
  const u32 strips = ceil_div(p.n, packed::kRows);
  const u32 depth = ceil_div(p.k, packed::kDepth);
  for_each_warp_task(u64{depth} * strips * p.experts, [&](u64 unit) {
    const u64 strip = unit / depth;
    run(p, {p.first_expert + static_cast<i32>(strip / strips),
            static_cast<i32>(strip % strips) * packed::kRows + lane_index() / kRunsPerRow,
            static_cast<i32>(unit % depth) * packed::kDepth + lane_index() % kRunsPerRow * kRun});
  });
}

}  // namespace moiety::dequantize
