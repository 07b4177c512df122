// The general epilogue of the wgmma kernel: any output type and strides, accumulation, and training. The
// sums pass through shared memory unfinished, a slice at a time, so that a thread can take adjacent columns.
#pragma once

#include "kernels/gemm/row_sums.cuh"
#include "kernels/gemm/vector_store.cuh"
#include "kernels/gemm/wgmma/multiply.cuh"

namespace moiety::wgmma {

using RawSlice = float[kRawSliceRows][kRawSlicePitch];

// Registers cannot be indexed at run time, so this has a case for every slice.
MOIETY_DEVICE void write_raw_slice(RawSlice& slice, const Sums& sums, int first_token, int thread) {
  float* corner = &slice[thread % 4 * 2][thread / kWarpSize * 16 + thread % kWarpSize / 4];
#pragma unroll
  for (int first = 0; first < kTactic.max_tokens; first += kRawSliceRows) {
    if (first != first_token) continue;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kRawSliceRows / 2; ++i) {
        corner[(i / 4 * 8 + i % 2) * kRawSlicePitch + block * kBlockRows + i / 2 % 2 * 8] =
            sums[block][first / 2 + i];
      }
    }
  }
}

class ThreadStore {
 public:
  explicit MOIETY_DEVICE ThreadStore(int consumer) : consumer_(consumer) {}

  // `tile` is the consumer's own part, and is not empty.
  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) const {
    const GemmParams& p = args.params;
    auto& slice =
        *reinterpret_cast<RawSlice*>(shared_memory + kShared.staging + consumer_ * kShared.slice_bytes);
    const int thread = ptx::fresh_thread_index() % kWarpgroupThreads;
    const int own_row = thread / kRowLanes;
    const int place = thread % kRowLanes * kVectorLength;
    const Columns columns(p, tile.group, tile.first_column + place);

    // A gradient asks L2 for all its rows, and fetches each a pass ahead. Not two: the loads would
    // share a scoreboard, and waiting for the older would wait for the newer.
    const auto row_at = [&](int row) { return tile.first_row + lesser(row + own_row, tile.rows - 1); };
    Columns::Row next;
    columns.fetch(next, row_at(0));
#pragma unroll
    for (int row = kPassRows; row < kTactic.max_tokens; row += kLineLanes * kPassRows)
      columns.prefetch(row_at(row + thread % kLineLanes * kPassRows));

#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kRawSliceRows) {
      sync_consumer(consumer_);
      write_raw_slice(slice, sums, first, thread);
      sync_consumer(consumer_);
#pragma unroll 1
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first + pass * kPassRows;
        const bool inside = row + own_row < tile.rows;
        const float* const own = slice[pass * kPassRows + own_row] + place * Columns::kGateStride;
        const Columns::Row fetched = next;
        columns.fetch(next, row_at(row + kPassRows));
        const float row_sum = inside ? columns.store(row_at(row), own, fetched) : 0;
        store_row_sum<kRowLanes>(kSpec, p, inside, row_at(row), tile.first_column / kConsumerColumns,
                                 row_sum);
      }
    }
  }

  static MOIETY_DEVICE void drain() {}

 private:
  using Columns = VectorStore<kBlockRows, false>;
  static constexpr int kRowLanes = kConsumerColumns / kVectorLength;
  static constexpr int kPassRows = kWarpgroupThreads / kRowLanes;
  static constexpr int kPasses = kRawSliceRows / kPassRows;
  static constexpr int kLineLanes = 4;  // that share their cache lines in any gate layout

  int consumer_;
};

}  // namespace moiety::wgmma
