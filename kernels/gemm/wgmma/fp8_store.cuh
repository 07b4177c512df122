// The epilogue of the wgmma kernel that quantizes a GLU's output for the next GEMM. The two consumers have 64
// columns each, which together are one block of scales. So they meet in shared memory, a slice at a time:
// each writes its own columns of all the slice's rows, and then quantizes all columns of half of them.
#pragma once

#include "kernels/device/elements.cuh"
#include "kernels/device/fp8.cuh"
#include "kernels/gemm/wgmma/outputs.cuh"
#include "kernels/ptx/store.cuh"

namespace moiety::wgmma {

class Fp8Store {
 public:
  explicit MOIETY_DEVICE Fp8Store(int consumer) : consumer_(consumer) {}

  // Also called by a consumer that is past the last column.
  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) {
    const Either<kTactic.flipped, FlippedOutputs, Outputs> outputs(args.params, tile);
#pragma unroll
    for (int first = 0; first < kTactic.max_tokens; first += kRows) {
      if constexpr (kSpec.preactivation != DType::none) keep(outputs, sums, first);
      outputs.fill_slice(shared_at(slice_offset(consumer_, slice_)), sums, first);
      // Whoever has come this far has also read the other slice, which is filled next.
      sync_all_consumers();
#pragma unroll
      for (int row = 0; row < kRows; row += kPassRows) {
        if (row == 0 || first + row < tile.rows) quantize_rows(args.params, tile, first, row);
      }
      slice_ ^= 1;
      if (first + kRows >= tile.rows) return;
    }
  }

  static MOIETY_DEVICE void drain() {}

 private:
  static constexpr int kRows = kTactic.flipped ? kBlockRows : kSliceRows;
  static constexpr int kPassRows = 2 * kWarpgroupThreads / fp8::kBlockLanes;
  static_assert(!kSpec.requantizes || kRows % kPassRows == 0);
  static_assert(!kSpec.requantizes || kSpec.preactivation == DType::none || kTactic.flipped);

  // Only FlippedOutputs can.
  template <class AnyOutputs>
  MOIETY_DEVICE void keep(const AnyOutputs& outputs, const Sums& sums, int first) const {
    if constexpr (requires { outputs.keep(0, sums, first); })
      outputs.keep(slice_offset(consumer_, slice_), sums, first);
  }

  MOIETY_DEVICE void quantize_rows(const GemmParams& p, const Tile& tile, int first,
                                   int first_of_slice) const {
    const int thread = ptx::fresh_thread_index() - kWarpgroupThreads;
    const int row = first_of_slice + thread / fp8::kBlockLanes;
    const int place = thread % fp8::kBlockLanes * kVectorBytes;
    const i32 column = tile.first_column - consumer_ * kConsumerColumns + place;

    const char* const slice = shared_memory + slice_offset(place / kConsumerColumns, slice_);
    fp8::Values values;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Elements<kSpec.output, kVectorLength> elements;
      elements.load_shared(slice + swizzled(row, place % kConsumerColumns / kVectorLength + half));
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) values[half * kVectorLength + i] = elements[i];
    }
    const float peak = column < p.columns ? fp8::peak_of(values) : 0;
    const float scale = p.out_scale.single_or(fp8::scale_for<fp8::kBlockLanes>(peak));
    const uint4 codes = fp8::quantize(values, scale);
    const i32 out_row = tile.first_row + first + row;
    // With a branch here, ptxas would no longer keep the main loop's descriptors in uniform registers.
    const bool inside = first + row < tile.rows && column < p.columns;
    ptx::store_if(inside, p.out.address(DType::e4m3, out_row, column), codes);
    ptx::store_if(inside && place == 0, p.out_scales.address(DType::fp32, out_row, column / kFp8Block),
                  scale);
  }

  int consumer_;
  int slice_ = 0;
};

}  // namespace moiety::wgmma
