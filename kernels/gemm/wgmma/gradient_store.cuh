// The fast epilogue of a gradient, for aligned 16-bit rows. The tensor cores wait for it, and it is bound by
// its instructions. So a slice is one run of them, with no branch and no wait for global memory.
#pragma once

#include "kernels/gemm/row_cursor.cuh"
#include "kernels/gemm/wgmma/gradient_stages.cuh"
#include "kernels/gemm/wgmma/thread_store.cuh"

namespace moiety::wgmma {

// One thread's part of a tile. Half a warp lies across the consumer's columns, so a slice takes two passes.
// It is a template so that other GEMMs do not compile it.
template <DType kType = kSpec.output>
class GradientStore {
 public:
  // `tile` is the consumer's own part. It may be empty, and its stages must still be visited.
  static MOIETY_DEVICE void store(const GemmParams& p, Tile tile, const Sums& sums, int consumer,
                                  Stage& stage) {
    GradientStore own(p, tile, consumer, ptx::fresh_thread_index() % kWarpgroupThreads);
    const int rows = tile.first_column < p.columns ? tile.rows : 0;
    const bool is_plain = is_plain_swiglu(kSpec.gradient.activation, parameters_of(kSpec, p, own.terms_));
    RawSlice& slice = raw_slice(consumer);
    float2 next_scales = own.fetch_scales(own.rows_);
#pragma unroll 1
    for (int first = 0; first < GradientStages::rows_of(tile); stage.advance()) {
      stage.wait_until_full();
      const int end = first + GradientStages::kRows;
#pragma unroll 1
      for (u32 z = stage.offset(); first < lesser(end, rows);
           first += kRawSliceRows, z += GradientStages::kSliceBytes) {
        const float2 scales = next_scales;
        next_scales = own.fetch_scales(own.rows_ - kRawSliceRows);
        sync_consumer(consumer);
        write_slice(slice, sums, first, ptx::fresh_thread_index() % kWarpgroupThreads);
        sync_consumer(consumer);
        is_plain ? own.store_slice<true>(slice, z, scales) : own.store_slice<false>(slice, z, scales);
      }
      first = end;
      __syncwarp();
      stage.release();
    }
  }

 private:
  static constexpr int kRowLanes = kPanelRows / kVectorLength, kPassRows = kWarpgroupThreads / kRowLanes;
  static_assert(2 * kPassRows == kRawSliceRows);

  MOIETY_DEVICE GradientStore(const GemmParams& p, const Tile& tile, int consumer, int thread)
      : GradientStore(p, tile, consumer, thread, tile.first_row + thread / kRowLanes,
                      tile.first_column + thread % kRowLanes * kVectorLength) {}

  MOIETY_DEVICE GradientStore(const GemmParams& p, const Tile& tile, int consumer, int thread, i32 row,
                              i32 column)
      : p_(p),
        terms_(load_column(kSpec, p, tile.group, 0)),
        thread_(thread),
        rows_(tile.rows - thread / kRowLanes),
        has_columns_(column < p.columns),
        in_slice_(GradientStages::offsets_of(tile.first_column - consumer * kPanelRows,
                                             consumer * kPanelRows + column - tile.first_column, p.columns)),
        to_ups_(Preactivation::starts(column, p.columns).up - Preactivation::starts(column, p.columns).gate),
        scales_({const_cast<void*>(p.row_scale.data), p.row_scale.stride, 0}, row, 0),
        out_(p.out, row, Preactivation::starts(column, p.columns).gate),
        kept_(p.kept_activation, row, column),
        row_sums_(p.row_sums, row + (sums_lower_row() ? kPassRows : 0), tile.first_column / kPanelRows) {}

  MOIETY_DEVICE bool sums_lower_row() const { return (thread_ & kRowLanes / 2) != 0; }

  // Of its two rows in the next slice, from the first of which so many `rows` are left.
  MOIETY_DEVICE float2 fetch_scales(int rows) {
    float scales[] = {1, 1};
#pragma unroll
    for (int pass = 0; pass < 2 && kSpec.row_scale != DType::none; ++pass, scales_.advance()) {
      __builtin_assume(__isGlobal(scales_.at()));
      if (rows > pass * kPassRows) scales[pass] = load_float(kSpec.row_scale, scales_.at(), 0);
    }
    return {scales[0], scales[1]};
  }

  // `z` is the offset of the slice's preactivation.
  template <bool kIsPlain>
  MOIETY_DEVICE void store_slice(const RawSlice& slice, u32 z, float2 scales) {
    const float upper = store_row<kIsPlain>(slice, z, 0, scales.x);
    const float lower = store_row<kIsPlain>(slice, z, kPassRows, scales.y);
    if constexpr (kSpec.gradient.sums_rows) store_row_sums(upper, lower);
    rows_ -= kRawSliceRows;
  }

  // Returns its part of the row's sum.
  template <bool kIsPlain>
  MOIETY_DEVICE float store_row(const RawSlice& slice, u32 z, int first, float scale) {
    const int row = first + thread_ / kRowLanes;
    const char* const line = shared_memory + z + row * GradientStages::kBoxRowBytes;
    Preactivation inputs;
    inputs.vectors[0].load_shared(line + in_slice_.gate);
    if constexpr (Preactivation::kGated) inputs.vectors[1].load_shared(line + in_slice_.up);
    const LoadedSums<kVectorLength> sums(&slice[row][thread_ % kRowLanes * kVectorLength]);
    const auto gradients = GradientVectors::of(p_, terms_, scale, sums, inputs, kIsPlain);

    const bool is_inside = has_columns_ && rows_ > first;
#pragma unroll
    for (int half = 0; half < Preactivation::kVectors; ++half)
      ptx::store_if(is_inside, out_.at(half * to_ups_), gradients.input.vectors[half].vector(0));
    out_.advance();
    if constexpr (kSpec.gradient.keeps_activation) {
      ptx::store_if(is_inside, kept_.at(), gradients.kept_activation.vector(0));
      kept_.advance();
    }
    return has_columns_ ? gradients.row_sum : 0;
  }

  // The two halves of the lanes each take one of the rows, so that those share all but the first shuffle.
  MOIETY_DEVICE void store_row_sums(float upper, float lower) {
    float sum = (sums_lower_row() ? lower : upper) +
                __shfl_xor_sync(kAllLanes, sums_lower_row() ? upper : lower, kRowLanes / 2);
#pragma unroll
    for (int distance = 1; distance < kRowLanes / 2; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    ptx::store_if(thread_ % (kRowLanes / 2) == 0 && rows_ > (sums_lower_row() ? kPassRows : 0),
                  row_sums_.at(), sum);
    row_sums_.advance();
  }

  const GemmParams& p_;
  EpilogueColumn terms_;
  int thread_;
  int rows_;  // from this thread's first row of the slice on
  bool has_columns_;
  GateRows in_slice_;
  i32 to_ups_;
  RowCursor<kSpec.row_scale, kPassRows> scales_;
  RowCursor<kType, kPassRows> out_, kept_;
  RowCursor<DType::fp32, kRawSliceRows> row_sums_;
};

}  // namespace moiety::wgmma
