// One GEMM of a layer of at most 8 tokens, for SM80 and later. Past the logits, the layer is two launches of
// it and nothing else: each block routes and groups the slots for itself, a shared expert is one more group,
// and in the down GEMM a block takes the same few columns of every expert, so that it can also combine.
//
// All warps have one role. Each takes an equal run of the block's pieces through a ring of its own. A unit
// that spans several runs is finished by the warp that began it, after the block's one barrier, adding the
// others' sums in order. No block waits for another, and nothing in global memory needs to be zeroed.
//
// A block takes about half of an SM. So from SM90 on, the down GEMM starts as the up GEMM issues its last
// loads, and fills its rings with weights while that drains: memory stays busy across the boundary.
#include "kernels/device/words.cuh"
#include "kernels/moe/shared_gate.cuh"
#include "kernels/moe/small_batch/combine.cuh"
#include "kernels/moe/small_batch/finish.cuh"
#include "kernels/moe/small_batch/slots.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::small_batch {

// The up GEMM lets the down GEMM start this many pieces before its end: its last loads, and the time that a
// block takes to reach its first.
constexpr u32 kLead = kStages + 2;

// The lanes hold the loads of this many pieces, and of those that take their stages after them.
constexpr u32 kTurns = kWarpSize - kStages;

// Each block asks L2 for rows of its own, whoever reads them later.
struct Prefetch {
  u32 first_step, bytes;  // steps are rows, or strips if they are packed

  template <const GemmSpec& kSpec>
  static MOIETY_DEVICE Prefetch of(const GemmParams& p, i64 most_bytes) {
    constexpr i32 kStep = kSpec.form.is_packed() ? packed::kRows : 1;
    const Run steps = Run::of(ceil_div(p.n, kStep), gridDim.x, blockIdx.x);
    const i64 stride = p.w.first.row_stride * bytes_of(kSpec.weights());
    const i64 length = kSpec.form.is_packed() ? stride : i64{p.k} * bytes_of(kSpec.weights());
    const i64 adjacent = length == stride ? steps.length : lesser(steps.length, 1U);
    return {steps.first, static_cast<u32>(lesser(adjacent * length, most_bytes))};
  }

  MOIETY_DEVICE void ask(DType type, const Matrix& weights) const {
    if (bytes > 0) ptx::prefetch_bytes(weights.address(type, first_step, 0), bytes);
  }
};

// Grouping the slots and filling the rings take a microsecond, in which memory would be idle. So the up
// GEMM's first slots ask for that much of their weights at once, unless a shared expert's are on their way.
constexpr u32 kPrefetchedSlots = kUp && !kVariant.has_shared ? 8 : 0, kPrefetchedBytes = 4096;

MOIETY_DEVICE bool is_last_warp() { return threadIdx.x + kWarpSize >= blockDim.x; }

// What the shared expert needs of no routing, by the last warp while the first ones route.
MOIETY_DEVICE void start_shared(const SmallBatchParams& params) {
  constexpr u32 kMostBytes = 32768;
  if (own_lane() == 0)
    Prefetch::of<kShared>(params.gemms[1], kMostBytes).ask(kShared.weights(), params.gemms[1].w.first);
  if constexpr (kGate.present()) {
    const u32 tokens = params.gate.wanted() ? params.slots.tokens : 0;
#pragma unroll 1
    for (u32 token = gridDim.x - 1 - blockIdx.x; token < tokens; token += gridDim.x)
      store_gate<kGate>(params.gate, token);
  }
}

// Commits a group of copies for each stage, however few the `pieces`. Lane i has the load of piece i.
MOIETY_DEVICE void fill_ring(Ring& ring, const Load& own, u32 pieces) {
  if constexpr (!kUp) {
#pragma unroll 1
    for (u32 lane = 0; lane < kStages; ++lane, ring.advance()) {
      if (lane < pieces) ring.load_weights(of_lane(own, lane));
    }
    ptx::wait_for_previous_kernel();
  }
#pragma unroll 1
  for (u32 lane = 0; lane < kStages; ++lane, ring.advance()) {
    if (lane < pieces) {
      if (kUp) ring.load_weights(of_lane(own, lane));
      ring.load_tokens(of_lane(own.piece, lane));
    }
    ptx::commit_copies();
  }
}

// Takes a warp's whole run through its ring. `guess` serves if it has the right number of groups.
MOIETY_DEVICE Totals take_run(const SmallBatchParams& params, Ring& ring, Remainder guess,
                              const OrderedTokens& tokens) {
  const u32 lane = own_lane();
  Totals totals;
  Sums products = {};  // of the present group, not yet weighted
  OrderedTokens::Batch loaded = OrderedTokens::kNeeded ? tokens.load() : OrderedTokens::Batch{};
  for (u32 done = 0;; done += kTurns, guess = {.groups = ~0U}, loaded = {}) {
    const Remainder rest =
        guess.groups == table().groups ? guess : Remainder::of(params, table().groups, done);
    if (kUp && rest.length <= kLead) ptx::allow_next_kernel();
    Load load = lane < rest.length ? rest.load : Load{};
    if (lane < rest.length) load.look_up_group(params);
    load = computed_here(load);
    const u32 weighted =
        __ballot_sync(kAllLanes, load.piece.ends != Ends::nothing || lane + 1 == rest.length);
    // Asked for with the first copies, and used only after they have been started.
    const PieceBounds bounds(params, load.piece, lane < rest.length);
    if (done == 0) {
      fill_ring(ring, load, rest.length);
      if (OrderedTokens::kNeeded) {
        tokens.store(loaded);
        __syncthreads();
      }
      if (rest.length == 0) return totals;
      if (kVariant.has_shared && !kStoresSlots) totals.load_gates(params);
      totals.inherits = !first_lane(load.piece.starts_unit());
    }
    if (kUp && lane < rest.length) prefetch_biases(params, load.piece);
    const float own_unit = bounds.unit();
    const u32 with_nans = PieceBounds::kMarksRows ? __ballot_sync(kAllLanes, bounds.any_nan()) : 0;
#pragma unroll 1
    for (u32 turn = 0; turn < kTurns; ++turn) {
      const u32 left = rest.length - turn;
      if (kUp && left == kLead) ptx::allow_next_kernel();
      const bool weighs = (weighted >> turn & 1) != 0;
      const RowTerms terms =
          RowTerms::vary() && weighs ? RowTerms(params, of_lane(load.piece, turn)) : RowTerms();
      const float unit = PieceBounds::kUnitVaries ? of_lane(own_unit, turn) : own_unit;
      const bool shared = kVariant.mixed && __any_sync(kAllLanes, lane == turn && load.piece.is_shared());
      if (OutputPlaces::kVary && weighs) totals.places = {params, of_lane(load.piece, turn)};
      ring.multiply(products, shared, unit,
                    OrderedTokens::kNeeded ? __shfl_sync(kAllLanes, tokens.of(load.piece), turn) : 0);
      if (left > kStages) {
        const Load ahead = of_lane(load, turn + kStages);
        ring.load_weights(ahead);
        ring.load_tokens(ahead.piece);
      }
      ptx::commit_copies();
      ring.advance();
      if (!weighs) continue;

      const Piece piece = of_lane(load.piece, turn);
      const bool any_nan = (with_nans >> turn & 1) != 0;
      totals.add(params, terms.applied_to(products, piece.gemm(params), piece, unit, any_nan), piece);
      products = {};
      if (left > 1) continue;
      totals.last = piece;
      return totals;
    }
  }
}

// Before its wait the down GEMM reads only what the up GEMM has waited for, and the slots; see SlotSource.
extern "C" __global__ void __launch_bounds__(kRings.most_warps* kWarpSize, ptx::kOverlappingKernels)
    moiety_small_batch(const __grid_constant__ SmallBatchParams params) {
  const Slots& slots = params.slots;
  if (!kUp) ptx::allow_next_kernel();
  SlotSource source(params);
  start_table(slots);
  // The divisions that cut up the work are done while the ids are awaited. With one token this is the number
  // of groups, unless slots are skipped.
  const u32 groups = lesser(slots.tokens * slots.top_k, slots.experts);
  const Remainder guess = computed_here(Remainder::of(params, groups, 0));
  OwnGroups own_groups = OrderedTokens::kNeeded ? computed_here(OwnGroups::of(params, groups)) : OwnGroups{};
  const Prefetch first = kPrefetchedSlots > 0
                             ? computed_here(Prefetch::of<kRouted>(params.gemms[0], kPrefetchedBytes))
                             : Prefetch{};
  const OwnSlot own = source.own_slot([&] {
    if (kUp) ptx::wait_for_previous_kernel();
    if (kUp && kVariant.has_shared && is_last_warp()) start_shared(params);
  });
  OrderedTokens::prefetch(params, own.expert);
  if (kPrefetchedSlots > 0 && threadIdx.x < kPrefetchedSlots && own.expert >= 0)
    first.ask(kRouted.weights(), params.gemms[0].w.matrix(kRouted.weights(), own.expert));
  fill_table(slots, own);
  if (kUp && kVariant.adapted) ptx::allow_next_kernel();  // which works on the adapter meanwhile
  if (OrderedTokens::kNeeded && table().groups != groups) own_groups = OwnGroups::of(params, table().groups);
  const OrderedTokens tokens(params, own_groups);
  Ring ring(params, warp_index());
  take_run(params, ring, guess, tokens).finish(params, ring);
  if (kVariant.sorted_down.routed) zero_padding(params, false);
  if (kVariant.sorted_down.shared) zero_padding(params, true);
  if (!kUp && (kVariant.in_order || (!kVariant.has_shared && table().groups == 0)))
    combine_own_columns(params);
}

}  // namespace moiety::small_batch
