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
#include "kernels/device/words.cuh"
#include "kernels/moe/prefetch_slot.cuh"
#include "kernels/moe/small_batch/finish.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::small_batch {

// The up GEMM lets the down GEMM start this many pieces before its end: its last loads, and the time that a
// block takes to reach its first.
constexpr u32 kLead = kStages + 2;

// The lanes hold the loads of this many pieces, and of those that take their stages after them.
constexpr u32 kTurns = kWarpSize - kStages;

// Grouping the slots and filling the rings take a microsecond, in which memory would be idle. So the first
// slots ask for that much of their weights at once: each block for rows of its own, whoever reads them later.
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

// Commits a group of copies for each stage, however few the `pieces`. Lane i has the load of piece i.
MOIETY_DEVICE void fill_ring(Ring& ring, const Load& own, u32 pieces, bool x_pending) {
  if (x_pending) {
#pragma unroll 1
    for (u32 lane = 0; lane < kStages; ++lane, ring.advance()) {
      if (lane < pieces) ring.load_weights(of_lane(own, lane));
    }
    ptx::wait_for_previous_kernel();
  }
#pragma unroll 1
  for (u32 lane = 0; lane < kStages; ++lane, ring.advance()) {
    if (lane < pieces) {
      if (!x_pending) ring.load_weights(of_lane(own, lane));
      ring.load_tokens(of_lane(own.piece, lane));
    }
    ptx::commit_copies();
  }
}

// Takes a warp's whole run through its ring. `guess` serves if it has the right number of groups.
MOIETY_DEVICE Totals take_run(const SmallBatchParams& params, Ring& ring, Remainder guess, bool x_pending) {
  const GemmParams& p = params.gemm;
  const u32 lane = own_lane();
  Totals totals;
  Sums products = {};  // of the present group, not yet weighted
  for (u32 done = 0;; done += kTurns, guess = {.groups = ~0U}) {
    const Remainder rest = guess.groups == table().groups ? guess : Remainder::of(p, table().groups, done);
    if (kUp && rest.length <= kLead) ptx::allow_next_kernel();
    const Load load = computed_here(lane < rest.length ? Load::of(p, rest.piece) : Load{});
    const u32 weighted =
        __ballot_sync(kAllLanes, load.piece.ends != Ends::nothing || lane + 1 == rest.length);
    // Asked for with the first copies, and used only after they have been started.
    const Bounds::Header bounds =
        lane < rest.length ? p.w_scales.bounds.header(kSpec.input, kSpec.unit(), load.piece.expert())
                           : Bounds::Header{};
    if (done == 0) {
      fill_ring(ring, load, rest.length, x_pending);
      if (rest.length == 0) return totals;
      totals.inherits = !first_lane(load.piece.starts_unit());
    }
    const float own_unit = Bounds::unit_for(kSpec.input, kSpec.unit(), bounds);
    const u32 with_nans =
        Bounds::marks_rows(kSpec.unit()) ? __ballot_sync(kAllLanes, bounds.any_nan != 0) : 0;
#pragma unroll 1
    for (u32 turn = 0; turn < kTurns; ++turn) {
      const u32 left = rest.length - turn;
      if (kUp && left == kLead) ptx::allow_next_kernel();
      const bool weighs = (weighted >> turn & 1) != 0;
      RowTerms terms = RowTerms::kVary && weighs ? RowTerms(p, of_lane(load.piece, turn)) : RowTerms();
      const float unit = Bounds::unit_varies(kSpec.input, kSpec.unit()) ? of_lane(own_unit, turn) : own_unit;
      ring.multiply(products, unit);
      if (left > kStages) {
        const Load ahead = of_lane(load, turn + kStages);
        ring.load_weights(ahead);
        ring.load_tokens(ahead.piece);
      }
      ptx::commit_copies();
      ring.advance();
      if (!weighs) continue;

      const Piece piece = of_lane(load.piece, turn);
      terms.apply_bounds(p, piece, unit, (with_nans >> turn & 1) != 0);
      totals.add(params, products, terms, piece);
      products = {};
      if (left > 1) continue;
      totals.last = piece;
      return totals;
    }
  }
}

extern "C" __global__ void __launch_bounds__(most_warps(kSpec) * kWarpSize, 2)
    moiety_small_batch(const __grid_constant__ SmallBatchParams params) {
  const Slots& slots = params.slots;
  const bool x_pending = !kUp && params.gemm.only_x_pending;
  if (!kUp) ptx::allow_next_kernel();
  prefetch_slot(slots, threadIdx.x);
  // The divisions that cut up the work are done while the ids are awaited. With one token this is the number
  // of groups, unless slots are skipped.
  const u32 groups = lesser(slots.tokens * slots.top_k, slots.experts);
  const Remainder guess = computed_here(Remainder::of(params.gemm, groups, 0));
  if (!x_pending) ptx::wait_for_previous_kernel();

  const OwnSlot own(slots);
  prefetch_weights(params.gemm, own.expert);
  fill_table(slots, own);
  Ring ring(params, warp_index());
  take_run(params, ring, guess, x_pending).finish(params, ring);
}

}  // namespace moiety::small_batch
