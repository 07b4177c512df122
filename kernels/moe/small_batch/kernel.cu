// One GEMM of a layer of at most 8 tokens, for SM80 and later. The layer is two launches of it and nothing
// else: each block groups the slots for itself, and in the down GEMM a block takes the same few columns of
// every expert, so that it can also combine.
//
// All warps have one role. Each takes an equal run of the block's pieces through a ring of its own. A unit
// that spans several runs is finished by the warp that began it, after the block's one barrier, adding the
// others' sums in order. No block waits for another, and nothing in global memory needs to be zeroed.
//
// A block takes about half of an SM. So from SM90 on, the down GEMM starts as the up GEMM issues its last
// loads, and fills its rings with weights while that drains: memory stays busy across the boundary.
#include "kernels/moe/small_batch/ring.cuh"
#include "kernels/ptx/cache.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::small_batch {

// The up GEMM lets the down GEMM start this many pieces before its end: its last loads, and the time that a
// block takes to reach its first.
constexpr u32 kLead = kStages + 2;

// Grouping and planning take over a microsecond, in which memory would be idle. So the first slots ask for
// that much of their weights at once: each block for rows of its own, whoever reads them later.
MOIETY_DEVICE void prefetch_weights(const GemmParams& p, i32 expert) {
  constexpr u32 kSlots = 8, kMostBytes = 4096;
  if (expert < 0 || threadIdx.x >= kSlots) return;
  const u32 row = blockIdx.x * (p.n / gridDim.x);
  const Matrix w = p.w.matrix(kSpec.weights(), expert);
  if constexpr (kSpec.form.is_packed()) {
    ptx::prefetch_bytes(packed::unit_at(w, row, 0), lesser<i64>(w.row_stride, kMostBytes));
  } else {
    const i64 row_bytes = i64{p.k} * bytes_of(kSpec.weights());
    const i64 bytes = w.row_stride == p.k ? (p.n - row) * row_bytes : row_bytes;  // that follow each other
    ptx::prefetch_bytes(w.address(kSpec.weights(), row, 0), lesser<i64>(bytes, kMostBytes));
  }
}

// What one group's products still need, for a lane's two rows. It is read before they are waited for.
struct RowTerms {
  float factors[2] = {1, 1};
  float biases[2] = {-0.0F, -0.0F};  // the down GEMM's count once for each slot, and are weighted with it

  MOIETY_DEVICE RowTerms(const GemmParams& p, Piece piece, Run columns) {
    const i32 expert = greater<i32>(table().expert_of_group[piece.group], 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i32 row = lesser(weight_row(p, columns, Sums::row(2 * half)), p.n - 1);
      factors[half] = sum_factor(kSpec, p, expert, row);
      if (!kUp && kSpec.bias != DType::none && piece.first_k >= p.k - kDepth)
        biases[half] = p.bias.load(kSpec.bias, expert, row);
    }
  }
};

MOIETY_DEVICE void add_weighted(Sums& sums, const Sums& products, const RowTerms& terms, Piece piece) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int slot = table().slot_in_group[piece.group][Sums::token(i)];
    const float value = products.values[i] * terms.factors[i / 2] + terms.biases[i / 2];
    if (slot != Table::kNoSlot) sums.values[i] += table().weight_of_slot[slot] * value;
  }
}

// `piece` is any of the unit's.
MOIETY_DEVICE void store_unit(const SmallBatchParams& params, Piece piece, Run columns, const Sums& sums) {
  const GemmParams& p = params.gemm;
#pragma unroll
  for (int i = 0; i < (kGated ? 2 : 4); ++i) {
    const int token = Sums::token(i);
    const auto column = static_cast<i32>(columns.first + Sums::row(i));
    if (token >= params.slots.tokens || Sums::row(i) >= columns.length) continue;
    if constexpr (kUp) {
      const int slot = table().slot_in_group[piece.group][token];
      if (slot == Table::kNoSlot) continue;
      const EpilogueColumn terms = load_column(kSpec, p, table().expert_of_group[piece.group], column);
      store_output(kSpec, p, slot, column, finish(kSpec, p, terms, slot, sums.values[i], sums.values[i | 2]));
    } else {
      const bool adds = params.addend_type != DType::none;
      store_output(kSpec, p, token, column,
                   sums.values[i] + (adds ? params.addend.load(params.addend_type, token, column) : 0));
    }
  }
}

// Commits a group of copies for each stage, however few the `pieces`. Returns the next piece to load.
MOIETY_DEVICE Piece fill_ring(const Ring& ring, const Work& work, Piece first, u32 pieces, bool x_pending) {
  if (x_pending) {
    Piece piece = first;
#pragma unroll 1
    for (u32 stage = 0; stage < lesser<u32>(pieces, kStages); ++stage, piece = work.after(piece))
      ring.load_weights(stage, piece, work.columns_of(piece));
    ptx::wait_for_previous_kernel();
  }
  Piece piece = first;
#pragma unroll 1
  for (u32 stage = 0; stage < kStages; ++stage, piece = work.after(piece)) {
    if (stage < pieces) {
      if (!x_pending) ring.load_weights(stage, piece, work.columns_of(piece));
      ring.load_tokens(stage, piece);
    }
    ptx::commit_copies();
  }
  return piece;
}

extern "C" __global__ void __launch_bounds__(most_warps(kSpec) * kWarpSize, 2)
    moiety_small_batch(const __grid_constant__ SmallBatchParams params) {
  const bool x_pending = !kUp && params.gemm.only_x_pending;
  if (!kUp) ptx::allow_next_kernel();
  if (!x_pending) ptx::wait_for_previous_kernel();

  const int warp = warp_index();
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  const OwnSlot own(params.slots);
  prefetch_weights(params.gemm, own.expert);
  const Work work(params.gemm, fill_table(params.slots, own));
  const Run run = Run::of(work.pieces(), warps, warp);
  const Ring ring(params, warp);
  Piece next = work.piece(run.first);
  Piece ahead = fill_ring(ring, work, next, run.length, x_pending);

  Piece piece = next;
  Sums products = {};  // of the present group, not yet weighted
  Sums sums = {};
  Sums inherited = {};  // of a unit that an earlier warp began
  bool inherits = run.length > 0 && !Work::starts_unit(next);
  u32 stage = 0;
#pragma unroll 1
  for (u32 left = run.length; left > 0; --left) {
    if (kUp && left <= kLead) ptx::allow_next_kernel();
    piece = next;
    const RowTerms terms(params.gemm, piece, work.columns_of(piece));
    products = products + ring.multiply(stage);
    if (left > kStages) {
      ring.load_weights(stage, ahead, work.columns_of(ahead));
      ring.load_tokens(stage, ahead);
      ahead = work.after(ahead);
    }
    ptx::commit_copies();
    stage = stage + 1 == kStages ? 0 : stage + 1;

    next = work.after(piece);
    if (next.first_k > 0 && left > 1) continue;
    add_weighted(sums, products, terms, piece);
    products = {};
    if (!Work::starts_unit(next)) continue;
    if (inherits) {
      inherited = sums;
    } else {
      store_unit(params, piece, work.columns_of(piece), sums);
    }
    sums = {};
    inherits = false;
  }

  ring.mailbox() = inherits ? sums : inherited;
  if (lane_index() == 0) table().passes_on[warp] = inherits;
  __syncthreads();
  if (run.length == 0 || inherits || Work::starts_unit(next)) return;
  for (int later = warp + 1;; ++later) {
    sums = sums + Ring(params, later).mailbox();
    if (!table().passes_on[later]) break;
  }
  store_unit(params, piece, work.columns_of(piece), sums);
}

}  // namespace moiety::small_batch
