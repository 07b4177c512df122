// A consumer warpgroup's ring of slices in shared memory (SM90). It fills them with outputs, and TMA drains
// them while the next tile is being multiplied.
#pragma once

#include "kernels/device/channels.cuh"
#include "kernels/ptx/tma.cuh"

namespace moiety {

// Every function is called by the whole warpgroup.
template <int kSlices>
class SliceRing {
 public:
  explicit MOIETY_DEVICE SliceRing(int consumer) : consumer_(consumer) {}

  // Among the slices of all consumers.
  MOIETY_DEVICE int index() const { return consumer_ * kSlices + slice_; }

  // Before a tile's first slice is filled.
  MOIETY_DEVICE void wait_until_free() const {
    if (issues_stores()) ptx::wait_for_store_reads<kSlices - 1>();
    sync_consumer(consumer_);
  }

  // One thread calls `store_boxes`. Unless this is the tile's `last` slice, the next is free on return.
  template <class StoreBoxes>
  MOIETY_DEVICE void send(bool last, const StoreBoxes& store_boxes) {
    // One barrier says both that this slice is written and that the next is free.
    ptx::fence_async_proxy();
    if (!last && issues_stores()) ptx::wait_for_store_reads<kSlices - 2>();
    sync_consumer(consumer_);
    if (issues_stores()) {
      store_boxes();
      ptx::commit_stores();
    }
    slice_ = slice_ + 1 == kSlices ? 0 : slice_ + 1;
  }

  // Shared memory must outlive the reads from it.
  static MOIETY_DEVICE void drain() {
    if (issues_stores()) ptx::wait_for_store_reads<0>();
  }

 private:
  static MOIETY_DEVICE bool issues_stores() { return threadIdx.x % kWarpgroupThreads == 0; }

  int consumer_;
  int slice_ = 0;
};

}  // namespace moiety
