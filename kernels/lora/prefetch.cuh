// Asks L2 for what a tile's Expansion will read of the factors. It is called before the tile's main loop, by
// threads that other work is waiting for, so it must take few instructions.
#pragma once

#include "kernels/common/tiles/operand_tile.h"
#include "kernels/lora/fragments.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::lora {

// The threads take a sector apiece in turn, which holds adjacent ranks or else adjacent columns.
template <int kThreads>
MOIETY_DEVICE void prefetch_columns(DType type, const Matrix& factor, i32 ranks, i32 first, i32 last,
                                    int thread) {
  constexpr int kSectorBytes = 32;
  const int sector = kSectorBytes / bytes_of(type);
  const auto prefetch = [&](i32 own_rank, i32 rank_step, i32 own_column, i32 column_step) {
#pragma unroll 1
    for (i32 rank = own_rank; rank < ranks; rank += rank_step) {
#pragma unroll 1
      for (i32 column = first + own_column; column <= last; column += column_step)
        ptx::prefetch_line(factor.address(type, rank, column));
    }
  };
  if (factor.row_stride == 1) return prefetch(0, sector, thread, kThreads);
  prefetch(thread % kRankStep, kRankStep, thread / kRankStep * sector, kThreads / kRankStep * sector);
}

// Called by `kThreads` consecutive threads, in whole warps. The tile has at most `kTokens` rows and `columns`
// columns.
template <int kThreads, int kTokens, class Lora>
MOIETY_DEVICE void prefetch_expansion(const Lora& lora, const GemmParams& p, const Tile& tile, i32 columns) {
  if constexpr (kSpec.lora.present()) {
    constexpr bool kHasGates = is_gated(kSpec.activation) && !kSpec.lora.split;
    const i32 first = tile.first_column, last = lesser(first + columns, p.columns) - 1;
    if (last < first) return;
    const int thread = ptx::fresh_thread_index() % kThreads;
    AdapterWalk<ceil_div(kTokens, kWarpSize)> walk(
        lora, thread % kWarpSize, [&](int token) { return token < tile.rows ? tile.first_row + token : -1; });
    while (walk.next()) {
#pragma unroll
      for (int part = 0; part < kLoraParts; ++part) {
        if (!has_part(part)) continue;
        const LoraFactor& factor = lora.factors[part];
        const Matrix matrix = factor.matrix(factor_type(part), walk.adapter(), tile.group);
        const auto prefetch = [&](i32 from, i32 to) {
          prefetch_columns<kThreads>(factor_type(part), matrix, factor.rank, from, to, thread);
        };
        if constexpr (!kHasGates) {
          prefetch(first, last);
        } else {
          const GateRows from = gate_rows(kSpec.layout, first, p.columns),
                         to = gate_rows(kSpec.layout, last, p.columns);
          prefetch(from.gate, to.gate);
          if constexpr (!operand_tile::gates_alternate(kSpec)) prefetch(from.up, to.up);
        }
      }
    }
  }
}

}  // namespace moiety::lora
