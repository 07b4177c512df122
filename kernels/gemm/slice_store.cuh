// A warpgroup's general epilogue, for one panel. The sums pass through shared memory unfinished, a slice at a
// time, so that a thread can take adjacent columns.
#pragma once

#include "kernels/device/channels.cuh"
#include "kernels/gemm/row_sums.cuh"
#include "kernels/gemm/vector_store.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::operand_tile {

// `tile` starts at the panel's first column. The warpgroup takes every `kStride`th slice of it, from the one
// at `first_token`, which must exist. `fill(first, thread)` writes the sums of the tokens from `first`
// on. See VectorStore for `kHoldsTerms`.
template <int kMostTokens, bool kHoldsTerms, int kStride = 1, class Fill>
MOIETY_DEVICE void store_slices(const GemmParams& p, const Tile& tile, int consumer, RawSlice& slice,
                                int first_token, const Fill& fill) {
  using Columns = VectorStore<kBlockRows, kHoldsTerms>;
  constexpr int kColumns = output_blocks(kSpec) * kBlockRows;
  constexpr int kRowLanes = kColumns / kVectorLength;
  constexpr int kPassRows = kWarpgroupThreads / kRowLanes;
  constexpr int kPasses = kRawSliceRows / kPassRows;
  constexpr int kLineLanes = 4;  // that share their cache lines in any gate layout
  constexpr int kSkipped = (kStride - 1) * kRawSliceRows;

  const int thread = ptx::fresh_thread_index() % kWarpgroupThreads;
  const int own_row = thread / kRowLanes;
  const int place = thread % kRowLanes * kVectorLength;
  const Columns columns(p, tile.group, tile.first_column + place);

  // A gradient asks L2 for all its rows, and fetches each a pass ahead. Not two: the loads would
  // share a scoreboard, and waiting for the older would wait for the newer.
  const auto row_at = [&](int row) { return tile.first_row + lesser(row + own_row, tile.rows - 1); };
  typename Columns::Row next;
  columns.fetch(next, row_at(first_token));
#pragma unroll
  for (int row = kPassRows; row < kMostTokens; row += kLineLanes * kPassRows) {
    if (first_token == 0) columns.prefetch(row_at(row + thread % kLineLanes * kPassRows));
  }

#pragma unroll 1
  for (int first = first_token; first < tile.rows; first += kStride * kRawSliceRows) {
    sync_consumer(consumer);
    fill(first, thread);
    sync_consumer(consumer);
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + pass * kPassRows;
      const bool inside = row + own_row < tile.rows;
      const float* const own = slice[pass * kPassRows + own_row] + place * Columns::kGateStride;
      const typename Columns::Row fetched = next;
      columns.fetch(next, row_at(row + kPassRows + (pass + 1 == kPasses ? kSkipped : 0)));
      const float row_sum = inside ? columns.store(row_at(row), own, fetched) : 0;
      store_row_sum<kRowLanes>(kSpec, p, inside, row_at(row), tile.first_column / kColumns, row_sum);
    }
  }
}

}  // namespace moiety::operand_tile
