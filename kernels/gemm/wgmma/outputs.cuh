// From a consumer's sums to 16-bit rows in shared memory, where both fast epilogues start.
#pragma once

#include "kernels/gemm/wgmma/multiply.cuh"
#include "kernels/ptx/grid.cuh"
#include "kernels/ptx/tma.cuh"

namespace moiety::wgmma {

constexpr int kSliceRows = greater(kTactic.slice_tokens, 16);
constexpr int kSliceBlockBytes = kSliceRows * kRowBytes;

// One thread's outputs in a tile. A warp has two strips of 8 columns in each output block, and a lane has one
// column of each strip. Of every 8 rows, it has two neighbours.
class Outputs {
 public:
  static constexpr int kStrips = 2 * kOutputBlocks;

  // `tile` is the consumer's own part, and is not empty.
  MOIETY_DEVICE Outputs(const GemmParams& params, const Tile& tile) : params_(params), tile_(tile) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const i32 column = tile.first_column + strip_start(strip) + lane() / 4;
      columns_[strip] = load_column(kSpec, params, tile.group, lesser(column, params.columns - 1));
    }
  }

  // Where a strip starts among the consumer's columns.
  MOIETY_DEVICE int strip_start(int strip) const {
    const int warp = thread_ % kWarpgroupThreads / kWarpSize;
    if constexpr (gates_alternate(kSpec)) return strip * kBlockRows / 2 + warp * 8;
    return strip / 2 * kBlockStride + warp * kWarpStride + strip % 2 * 8;
  }

  // In the thread's `index`th row. Called by whole warps. Outside the tile the result means nothing.
  MOIETY_DEVICE float value(const Sums& sums, int strip, int index) const {
    const float2 pair = gate_and_up(sums, strip, index / 2 * 4 + index % 2);
    const int row = index / 2 * 8 + lane() % 4 * 2 + index % 2;
    return finish(kSpec, params_, columns_[strip], tile_.first_row + lesser(row, tile_.rows - 1), pair.x,
                  pair.y);
  }

  // Writes the rows from `first` on, transposed. One instruction stores 16 rows of a block's two strips.
  MOIETY_DEVICE void fill_slice(u32 slice, const Sums& sums, int first) const {
#pragma unroll
    for (int row = 0; row < kSliceRows && first + row < kTactic.max_tokens; row += 16) {
#pragma unroll
      for (int block = 0; block < kOutputBlocks; ++block) {
        u32 matrices[4];
#pragma unroll
        for (int matrix = 0; matrix < 4; ++matrix) {
          const int strip = 2 * block + matrix % 2;
          const int index = (first + row) / 4 + matrix / 2 * 2;
          const float low = value(sums, strip, index);
          const float high = value(sums, strip, index + 1);
          matrices[matrix] = pack(kSpec.output, low, high);
        }
        ptx::store_transposed(place_in(slice, block) + row * kRowBytes, matrices);
      }
    }
  }

 private:
  MOIETY_DEVICE int lane() const { return thread_ % kWarpSize; }

  // The lane's address for the first rows of a block's two strips.
  MOIETY_DEVICE u32 place_in(u32 slice, int block) const {
    const int row = lane() / 16 * 8 + lane() % 8, strip = lane() / 8 % 2;
    if constexpr (!kSpec.transposed)
      return slice + swizzled(row, strip_start(strip) / 8) + block * kSliceBlockBytes;
    const int start = strip_start(2 * block + strip);
    return slice + start / kBlockRows * kSliceBlockBytes + swizzled(row, start % kBlockRows / 8);
  }

  // `upper` indexes the sum in weight row lane / 4 of the warp's 16; that of the row 8 below is 2 further.
  MOIETY_DEVICE float2 gate_and_up(const Sums& sums, int strip, int upper) const {
    if constexpr (gates_alternate(kSpec)) {
      // Column c of the strip wants rows 2c and 2c + 1. Each lane sends one of its two rows in each shuffle.
      const int quad = lane() / 4;
      const bool holds_gates = quad % 2 == 0;
      const bool wants_upper = quad < 4;
      const int source = (quad % 4 * 2 + (wants_upper ? 0 : 1)) * 4 + lane() % 4;
      const float first = ptx::shuffle_sum(holds_gates ? sums[strip][upper] : sums[strip][upper + 2], source);
      const float second =
          ptx::shuffle_sum(holds_gates ? sums[strip][upper + 2] : sums[strip][upper], source ^ 4);
      return wants_upper ? float2{first, second} : float2{second, first};
    } else if constexpr (is_gated(kSpec.activation)) {
      return {sums[0][upper + 2 * strip], sums[1][upper + 2 * strip]};
    } else {
      return {sums[strip / 2][upper + strip % 2 * 2], 0};
    }
  }

  // With quantized weights the main loop is short of registers. Otherwise this is.
  int thread_ = kSpec.codes != DType::none ? ptx::fresh_thread_index() : static_cast<int>(threadIdx.x);
  const GemmParams& params_;
  const Tile& tile_;
  EpilogueColumn columns_[kStrips];
};

}  // namespace moiety::wgmma
