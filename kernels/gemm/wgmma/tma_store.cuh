// The fast epilogue of the wgmma kernel, for aligned 16-bit outputs. Each consumer warpgroup runs its own.
#pragma once

#include "kernels/gemm/wgmma/outputs.cuh"

namespace moiety::wgmma {

// Transposes 16-bit outputs through a ring of slices in shared memory, which TMA drains while the next tile
// is being multiplied.
class TmaStore {
 public:
  explicit MOIETY_DEVICE TmaStore(int consumer) : consumer_(consumer) {}

  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) {
    const Outputs outputs(args.params, tile);
    if (issues_stores()) ptx::wait_for_store_reads<kSlices - 1>();
    sync_consumer(consumer_);
#pragma unroll
    for (int first = 0; first < kTactic.max_tokens; first += kSliceRows) {
      outputs.fill_slice(slice(), sums, first);
      ptx::fence_async_proxy();
      // One barrier says both that this slice is written and that the next is free.
      const bool last = first + kSliceRows >= tile.rows;
      if (!last && issues_stores()) ptx::wait_for_store_reads<kSlices - 2>();
      sync_consumer(consumer_);
      if (issues_stores()) send_slice(args, tile, first);
      slice_ = slice_ + 1 == kSlices ? 0 : slice_ + 1;
      if (last) return;
    }
  }

  // Shared memory must outlive the reads from it.
  static MOIETY_DEVICE void drain() {
    if (issues_stores()) ptx::wait_for_store_reads<0>();
  }

 private:
  static MOIETY_DEVICE bool issues_stores() { return threadIdx.x % kWarpgroupThreads == 0; }
  MOIETY_DEVICE u32 slice() const { return shared_at(slice_offset(consumer_, slice_)); }

  // See Arguments::out for the coordinates.
  MOIETY_DEVICE void send_slice(const Arguments& args, const Tile& tile, int first) const {
    const int rows = lesser(tile.rows - first, int{kSliceRows});
#pragma unroll
    for (int block = 0; block < kOutputBlocks; ++block) {
      const int3 at{tile.first_column + block * kBlockRows, kSliceRows - rows, tile.first_row + first + rows};
      ptx::store_box(args.out, at, slice() + block * kSliceBlockBytes);
    }
    ptx::commit_stores();
  }

  int consumer_;
  int slice_ = 0;
};

}  // namespace moiety::wgmma
