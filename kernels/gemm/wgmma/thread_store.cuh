// The general epilogue of the wgmma kernel: any output type and strides, and accumulation. The sums pass
// through shared memory unfinished, so that a thread can take one column and a warp store adjacent ones.
#pragma once

#include "kernels/gemm/wgmma/multiply.cuh"

namespace moiety::wgmma {

using RawSlice = float[kRawSliceRows][kRawSlicePitch];

// Registers cannot be indexed at run time, so this has a case for every slice.
MOIETY_DEVICE void write_raw_slice(RawSlice& slice, const Sums& sums, int first_token, int thread) {
  float* corner = &slice[thread % 4 * 2][thread / kWarpSize * 16 + lane_index() / 4];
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

// `tile` is the consumer's own part, and is not empty.
MOIETY_DEVICE void store_by_threads(const GemmParams& p, const Tile& tile, const Sums& sums, int consumer) {
  constexpr int kRowsAtOnce = kWarpgroupThreads / kConsumerColumns;
  auto& slice =
      *reinterpret_cast<RawSlice*>(shared_memory + kShared.staging + consumer * kShared.slice_bytes);
  const int thread = static_cast<int>(threadIdx.x) % kWarpgroupThreads;
  const int place = thread % kConsumerColumns;
  const int gate = gates_alternate(kSpec) ? 2 * place : place;
  const int up = gates_alternate(kSpec) ? gate + 1 : (gate + kBlockRows) % kPanelRows;
  const i32 column = tile.first_column + place;
  const EpilogueColumn terms = load_column(kSpec, p, tile.group, lesser(column, p.columns - 1));

#pragma unroll 1
  for (int first = 0; first < tile.rows; first += kRawSliceRows) {
    sync_consumer(consumer);
    write_raw_slice(slice, sums, first, thread);
    sync_consumer(consumer);
    const int rows = column < p.columns ? lesser(tile.rows - first, int{kRawSliceRows}) : 0;
#pragma unroll 2
    for (int i = thread / kConsumerColumns; i < rows; i += kRowsAtOnce) {
      const i32 row = tile.first_row + first + i;
      store_output(kSpec, p, row, column, finish(kSpec, p, terms, row, slice[i][gate], slice[i][up]));
    }
  }
}

struct ThreadStore {
  int consumer;

  explicit MOIETY_DEVICE ThreadStore(int index) : consumer(index) {}
  MOIETY_DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) const {
    store_by_threads(args.params, tile, sums, consumer);
  }
  static MOIETY_DEVICE void drain() {}
};

}  // namespace moiety::wgmma
