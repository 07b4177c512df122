// The fast epilogue of the wgmma kernel, for aligned 16-bit outputs. Each consumer warpgroup runs its own.
#pragma once

#include "kernels/device/slices.cuh"
#include "kernels/gemm/wgmma/outputs.cuh"

namespace moiety::wgmma {

class TmaStore {
 public:
  explicit MOIETY_DEVICE TmaStore(int consumer) : ring_(consumer) {}

  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) {
    const Outputs outputs(args.params, tile);
    ring_.wait_until_free();
#pragma unroll
    for (int first = 0; first < kTactic.max_tokens; first += kSliceRows) {
      outputs.fill_slice(slice(), sums, first);
      const bool last = first + kSliceRows >= tile.rows;
      ring_.send(last, [&] { store_boxes(args, tile, first); });
      if (last) return;
    }
  }

  static MOIETY_DEVICE void drain() { SliceRing<kSlices>::drain(); }

 private:
  MOIETY_DEVICE u32 slice() const { return shared_at(slice_offset(0, ring_.index())); }

  // See Arguments::out for the coordinates.
  MOIETY_DEVICE void store_boxes(const Arguments& args, const Tile& tile, int first) const {
    const int rows = lesser(tile.rows - first, int{kSliceRows});
#pragma unroll
    for (int block = 0; block < kOutputBlocks; ++block) {
      const int3 at{tile.first_column + block * kBlockRows, kSliceRows - rows, tile.first_row + first + rows};
      ptx::store_box(args.out, at, slice() + block * kSliceBlockBytes);
    }
  }

  SliceRing<kSlices> ring_;
};

}  // namespace moiety::wgmma
