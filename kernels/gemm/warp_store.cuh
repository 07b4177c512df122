// The epilogue of a warp that multiplies by mma.sync. Its sums are the output transposed, so it turns them
// through a slice of shared memory, a few tokens at a time. A lane then finishes and stores 8 adjacent
// columns.
#pragma once

#include "kernels/gemm/row_sums.cuh"
#include "kernels/gemm/vector_store.cuh"
#include "kernels/gemm/warp_operands.cuh"

namespace moiety::warp_tile {

// A slice lies in a stage, and so has half a step if that has half the depth.
constexpr int kSliceTokens = kTokenStep * kTactic.row_bytes / kRowBytes;
constexpr int kStepSlices = kTokenStep / kSliceTokens;

// The padding spreads the four rows that a warp writes at once over all banks.
struct alignas(kVectorBytes) Slice {
  float sums[kSliceTokens][kBlocks * kWarpRows + 4];
};

// Registers cannot be indexed at run time, so this has a case for every slice.
MOIETY_DEVICE void write_slice(Slice& slice, const Sums& sums, int wanted) {
  const int lane = ptx::fresh_thread_index() % kWarpSize;
#pragma unroll
  for (int index = 0; index < kWarpSteps * kStepSlices; ++index) {
    if (index != wanted) continue;
#pragma unroll
    for (int fragment = 0; fragment < kRowFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < kSliceTokens / 2; ++i) {
        slice.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][fragment * kInstructionRows + i / 2 % 2 * 8 + lane / 4] =
            sums[index / kStepSlices][index % kStepSlices + i / 4][fragment][i % 4];
      }
    }
  }
}

MOIETY_DEVICE void store_tile(const Sums& sums, const GemmParams& p, const Tile& tile, const Share& share,
                              Slice& slice) {
  constexpr int kLanesPerRow = output_blocks(kSpec) * kWarpRows / kVectorLength;
  using Columns = VectorStore<kWarpRows, true>;
  const int lane = ptx::fresh_thread_index() % kWarpSize;
  const int first_gate = lane % kLanesPerRow * kVectorLength * Columns::kGateStride;  // among the warp's rows
  const Columns columns(p, tile.group, tile.first_column + column_of(kSpec, share.position(first_gate)));
  const i32 part = tile.first_column / kTactic.weight_rows() * kTactic.row_warps + share.row_warp;

#pragma unroll 1
  for (int index = 0; index < share.steps(tile) * kStepSlices; ++index) {
    __syncwarp();
    write_slice(slice, sums, index);
    __syncwarp();
    const int first_token = share.token(index / kStepSlices) + index % kStepSlices * kSliceTokens;
    const int tokens = lesser(tile.rows - first_token, int{kSliceTokens});
#pragma unroll 1
    for (int first = 0; first < tokens; first += kWarpSize / kLanesPerRow) {
      const int token = first + lane / kLanesPerRow;
      const i32 row = tile.first_row + first_token + token;
      float row_sum = 0;
      if (token < tokens) {
        Columns::Row fetched;
        columns.fetch(fetched, row);
        row_sum = columns.store(row, slice.sums[token] + first_gate, fetched);
      }
      store_row_sum<kLanesPerRow>(kSpec, p, token < tokens, row, part, row_sum);
    }
  }
}

}  // namespace moiety::warp_tile
