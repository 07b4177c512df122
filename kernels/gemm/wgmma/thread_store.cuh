// The general epilogue of the wgmma kernel: any output type and strides, accumulation, and training.
#pragma once

#include "kernels/gemm/slice_store.cuh"
#include "kernels/gemm/wgmma/multiply.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace moiety::wgmma {

// Registers cannot be indexed at run time, so there is a case for every slice. A binary search finds it, and
// the stores are in PTX so that the compiler does not merge the cases.
template <int kFirst = 0, int kEnd = kTactic.max_tokens / kRawSliceRows>
MOIETY_DEVICE void write_raw_slice(RawSlice& slice, const Sums& sums, int first_token, int thread) {
  if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kMiddle > kFirst) {
    if (first_token < kMiddle * kRawSliceRows)
      return write_raw_slice<kFirst, kMiddle>(slice, sums, first_token, thread);
    write_raw_slice<kMiddle, kEnd>(slice, sums, first_token, thread);
  } else {
    const u32 corner =
        shared_address(&slice[thread % 4 * 2][thread / kWarpSize * kWarpStride + thread % kWarpSize / 4]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kRawSliceRows / 2; ++i) {
        const int place = (i / 4 * 8 + i % 2) * kRawSlicePitch + block * kBlockStride + i / 2 % 2 * 8;
        ptx::store_word(corner + place * sizeof(float), sums[block][kFirst * kRawSliceRows / 2 + i]);
      }
    }
  }
}

// With the tokens on the M side, one warp has a whole slice.
MOIETY_DEVICE void write_flipped_slice(RawSlice& slice, const Sums& sums, int first_token, int thread) {
  static_assert(kRawSliceRows == kWarpTokens);
  if (first_token % kBlockRows != thread / kWarpSize * kWarpTokens) return;
  float* corner = &slice[thread % kWarpSize / 4][thread % 4 * 2];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block != first_token / kBlockRows) continue;
#pragma unroll
    for (int i = 0; i < (kTactic.flipped ? kFlippedSums : 0); i += 2)
      *reinterpret_cast<float2*>(corner + i / 2 % 2 * 8 * kRawSlicePitch + i / 4 * 8) = {sums[block][i],
                                                                                         sums[block][i + 1]};
  }
}

MOIETY_DEVICE void write_slice(RawSlice& slice, const Sums& sums, int first_token, int thread) {
  if constexpr (kTactic.flipped) {
    write_flipped_slice(slice, sums, first_token, thread);
  } else {
    write_raw_slice(slice, sums, first_token, thread);
  }
}

MOIETY_DEVICE RawSlice& raw_slice(int consumer) {
  return *reinterpret_cast<RawSlice*>(shared_memory + kShared.staging + consumer * kShared.slice_bytes);
}

class ThreadStore {
 public:
  explicit MOIETY_DEVICE ThreadStore(int consumer) : consumer_(consumer) {}

  // `tile` is the consumer's own part, and is not empty.
  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) const {
    RawSlice& slice = raw_slice(consumer_);
    store_slices<kTactic.max_tokens, false>(
        args.params, tile, consumer_, slice, 0,
        [&](int first, int thread) { write_slice(slice, sums, first, thread); });
  }

  static MOIETY_DEVICE void drain() {}

 private:
  int consumer_;
};

}  // namespace moiety::wgmma
