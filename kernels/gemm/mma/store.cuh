// The epilogue of the mma kernel. The sums are the output transposed, so each warp turns its own through a
// slice of shared memory, one step of tokens at a time. A lane then finishes and stores 8 adjacent columns.
#pragma once

#include "kernels/device/elements.cuh"
#include "kernels/gemm/mma/multiply.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::mma {

// The padding spreads the four rows that a warp writes at once over all banks.
struct alignas(kVectorBytes) Slice {
  float sums[kTokenStep][kBlocks * kWarpRows + 4];
};

// Registers cannot be indexed at run time, so this has a case for every step.
MOIETY_DEVICE void write_slice(Slice& slice, const Sums& sums, int wanted_step) {
  const int lane = ptx::fresh_thread_index() % kWarpSize;
#pragma unroll
  for (int step = 0; step < kWarpSteps; ++step) {
    if (step != wanted_step) continue;
#pragma unroll
    for (int fragment = 0; fragment < kRowFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        slice.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][fragment * kInstructionRows + i / 2 % 2 * 8 + lane / 4] =
            sums[step][i / 4][fragment][i % 4];
      }
    }
  }
}

MOIETY_DEVICE void store_columns(const GemmParams& p, i32 row, i32 column, float (&values)[kVectorLength]) {
  if (kSpec.out_storage == Storage::row_major && column + kVectorLength <= p.columns) {
    using Output = Elements<kSpec.output, kVectorLength>;
    if constexpr (kSpec.accumulate) {
      Output old;
      old.load(p.out, row, column);
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) values[i] += old[i];
    }
    Output::store(p.out, row, column, values);
    return;
  }
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i) {
    if (column + i < p.columns) store_output(kSpec, p, row, column + i, values[i]);
  }
}

MOIETY_DEVICE void store_tile(const Sums& sums, const GemmParams& p, const Tile& tile, const Share& share,
                              Slice& slice) {
  constexpr int kLanesPerRow = output_blocks(kSpec) * kWarpRows / kVectorLength;
  // Where among the warp's weight rows a lane's gates and ups lie.
  constexpr int kGateStride = gates_alternate(kSpec) ? 2 : 1;
  constexpr int kUpDistance = gates_alternate(kSpec) ? 1 : is_gated(kSpec.activation) ? kWarpRows : 0;
  const int lane = ptx::fresh_thread_index() % kWarpSize;
  const int first_gate = lane % kLanesPerRow * kVectorLength * kGateStride;
  const i32 column = tile.first_column + column_of(kSpec, share.position(first_gate));

  EpilogueColumn terms[kVectorLength];
#pragma unroll
  for (int i = 0; i < kVectorLength; ++i)
    terms[i] = load_column(kSpec, p, tile.group, lesser(column + i, p.columns - 1));

#pragma unroll 1
  for (int step = 0; step < share.steps(tile); ++step) {
    __syncwarp();
    write_slice(slice, sums, step);
    __syncwarp();
    const int tokens = lesser(tile.rows - share.token(step), int{kTokenStep});
#pragma unroll 1
    for (int token = lane / kLanesPerRow; token < tokens; token += kWarpSize / kLanesPerRow) {
      const i32 row = tile.first_row + share.token(step) + token;
      const float* gates =
          static_cast<const float*>(__builtin_assume_aligned(slice.sums[token] + first_gate, kVectorBytes));
      float values[kVectorLength];
#pragma unroll
      for (int i = 0; i < kVectorLength; ++i) {
        values[i] =
            finish(kSpec, p, terms[i], row, gates[i * kGateStride], gates[i * kGateStride + kUpDistance]);
      }
      store_columns(p, row, column, values);
    }
  }
}

}  // namespace moiety::mma
