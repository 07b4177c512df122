#pragma once

#include "kernels/common/steps/gemm.h"
#include "kernels/device/warp.cuh"

namespace moiety {

MOIETY_DEVICE void zero_row(DType type, Storage storage, const Matrix& matrix, u32 row, i32 columns) {
  const i32 vector_length = kVectorBytes / bytes_of(type);
  const i32 vectors = storage == Storage::row_major ? columns / vector_length : 0;
  auto* start = reinterpret_cast<uint4*>(matrix.address(type, row, 0));
#pragma unroll 1
  for (i32 vector = lane_index(); vector < vectors; vector += kWarpSize) start[vector] = uint4{};
#pragma unroll 1
  for (i32 column = vectors * vector_length + lane_index(); column < columns; column += kWarpSize)
    matrix.store(type, row, column, 0);
}

// Every block calls it, once the previous kernel has ended.
MOIETY_DEVICE void clear_tickets(const GemmParams& p, int warp) {
  if (p.tickets != nullptr && blockIdx.x == 0 && warp == 0 && lane_index() < kSortTickets)
    p.tickets[lane_index()] = 0;
}

// Zeroes the tickets, and the outputs from `first_row` on. Every block calls it with warps 0 to `warps` - 1;
// each takes whole rows.
MOIETY_DEVICE void zero_tail(const GemmSpec& spec, const GemmParams& p, i32 first_row, int warp, int warps) {
  clear_tickets(p, warp);
  if (!p.zero_tail) return;
  for (u32 row = first_row + blockIdx.x * warps + warp; row < static_cast<u32>(p.rows);
       row += gridDim.x * warps) {
    if (!spec.requantizes) {  // whose codes only the next GEMM reads
      zero_row(spec.output, spec.out_storage, p.out, row,
               is_gated(spec.gradient.activation) ? 2 * p.columns : p.columns);
    }
    if (spec.preactivation != DType::none && !spec.gradient.present)
      zero_row(spec.preactivation, spec.out_storage, p.preactivation, row, p.n);
  }
}

}  // namespace moiety
