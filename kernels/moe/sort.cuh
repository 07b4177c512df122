// Stable counting sort of the slots by expert.
//
// Each block owns a run of slots, and needs two counts for each expert: of the slots before its run, and of
// the rest. A scan turns them into the row at which the run's first slot of that expert belongs; then the run
// is dealt out in order. With few slots every block counts them all, in one launch. With many, a first launch
// writes each run's histogram and a second adds those up. No block ever waits for another.
#pragma once

#include "kernels/common/steps/moe_launch.h"
#include "kernels/common/tiles/tiling.h"
#include "kernels/device/warp.cuh"
#include "kernels/moe/prefetch_slot.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety {

extern __shared__ i32 shared_counts[];

template <class Id>
MOIETY_DEVICE Id id_of_slot(const Slots& slots, u32 slot) {
  const IndexMatrix& ids = slots.ids;
  if (ids.data == nullptr) return 0;
  const bool even = ids.row_stride == slots.top_k * ids.column_stride;  // saves the division
  return static_cast<const Id*>(
      ids.data)[even ? slot * ids.column_stride
                     : slot / slots.top_k * ids.row_stride + slot % slots.top_k * ids.column_stride];
}

struct Counts {
  i32* before;
  i32* rest;
};

// Counts the slots of `run`: in `before` if they lie below `split`.
template <class Id>
MOIETY_DEVICE void count(const Slots& slots, Run run, u32 split, Counts counts) {
  constexpr int kBatch = 8;  // loads go out together, since an atomic holds back those after it
  const u32 end = run.first + run.length;
  for (u32 first = run.first + threadIdx.x; first < end; first += kBatch * blockDim.x) {
    Id ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const u32 slot = first + i * blockDim.x;
      if (slot < end) ids[i] = id_of_slot<Id>(slots, slot);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const u32 slot = first + i * blockDim.x;
      if (slot >= end) break;
      const i32 expert = slots.expert_of(ids[i]);
      if (expert >= 0) atomicAdd((slot < split ? counts.before : counts.rest) + expert, 1);
    }
  }
}

// Where there are more threads than experts, several share an expert's column of the histograms.
MOIETY_DEVICE void add_histograms(const SortParams& p, u32 blocks, Counts counts) {
  const u32 sharers = greater(blockDim.x / p.slots.experts, 1U);
  for (u32 task = threadIdx.x; task < sharers * p.slots.experts; task += blockDim.x) {
    const u32 expert = task % p.slots.experts;
    i32 before = 0;
    i32 all = 0;
#pragma unroll 16
    for (u32 block = task / p.slots.experts; block < blocks; block += sharers) {
      const i32 slots = p.histograms[block * p.slots.experts + expert];
      all += slots;
      before += block < blockIdx.x ? slots : 0;
    }
    atomicAdd(counts.before + expert, before);
    atomicAdd(counts.rest + expert, all - before);
  }
}

// Adds to `before` the rows of all lower experts. Block 0 also writes the offsets. In the last thread it
// returns the number of rows.
MOIETY_DEVICE i32 scan(const SortParams& p, Counts counts, i32* warp_totals) {
  const auto [before, rest] = counts;
  const u32 share = ceil_div<u32>(p.slots.experts, blockDim.x);
  const u32 first = threadIdx.x * share;
  const u32 last = lesser<u32>(first + share, p.slots.experts);
  i32 own_rows = 0;
  for (u32 expert = first; expert < last; ++expert) own_rows += before[expert] + rest[expert];

  const int warp = warp_index();
  const i32 rows_in_warp = running_sum(own_rows);
  if (lane_index() == kWarpSize - 1) warp_totals[warp] = rows_in_warp;
  __syncthreads();
  i32 row =
      last_lane(running_sum(lane_index() < warp ? warp_totals[lane_index()] : 0)) + rows_in_warp - own_rows;

  for (u32 expert = first; expert < last; ++expert) {
    before[expert] += row;
    row = before[expert] + rest[expert];
    if (blockIdx.x == 0) p.offsets[expert] = row;
  }
  return row;
}

// Called by one warp.
MOIETY_DEVICE void zero_tail(const SortParams& p, Run run, u32 used_rows) {
  for (u32 row = greater<u32>(run.first, used_rows) + lane_index(); row < run.first + run.length;
       row += kWarpSize) {
    p.token_of_row[row] = 0;
    p.weight_of_row[row] = 0;
  }
}

// A thread takes one slot. Lanes that hold the same expert take consecutive rows, and the warps take turns.
MOIETY_DEVICE void deal(const SortParams& p, Run run, i32* next_row) {
  const u32 end = run.first + run.length;
  const u32 warp = warp_index();
  for (u32 first = run.first; first < end; first += blockDim.x) {
    const u32 slot = first + threadIdx.x;
    const u32 token = slot / p.slots.top_k;
    const u32 choice = slot - token * p.slots.top_k;
    const i32 expert = slot < end ? p.slots.expert(token, choice) : -1;
    const u32 alike = __match_any_sync(kAllLanes, expert);
    const int leader = __ffs(static_cast<int>(alike)) - 1;
    i32 first_row = 0;
    for (u32 turn = 0; turn * kWarpSize < lesser(end - first, blockDim.x); ++turn) {
      __syncthreads();
      if (turn == warp && expert >= 0 && lane_index() == leader)
        first_row = atomicAdd(next_row + expert, __popc(alike));
    }
    const i32 row = __shfl_sync(kAllLanes, first_row, leader) + __popc(alike & ((1U << lane_index()) - 1));
    if (slot < end) p.row_of_slot[slot] = expert < 0 ? -1 : row;
    if (expert >= 0 && p.token_of_row != nullptr) p.token_of_row[row] = static_cast<i32>(token);
    if (expert >= 0 && p.weight_of_row != nullptr) p.weight_of_row[row] = p.slots.weight(token, choice);
  }
}

// Called by each of the first `args.blocks` blocks.
MOIETY_DEVICE void sort(const SortArguments& args) {
  const SortParams& p = args.params;
  const Counts counts{shared_counts, shared_counts + p.slots.experts};
  const u32 slots = p.slots.tokens * p.slots.top_k;
  const Run own = Run::of(slots, args.blocks, blockIdx.x);
  for (u32 i = threadIdx.x; i < 2U * p.slots.experts; i += blockDim.x) shared_counts[i] = 0;
  __syncthreads();

  ptx::allow_next_kernel();
  if (threadIdx.x < own.length) prefetch_slot(p.slots, own.first + threadIdx.x);
  ptx::wait_for_previous_kernel();
  if (args.pass == SortPass::place) {
    add_histograms(p, args.blocks, counts);
  } else {
    const Run run = args.pass == SortPass::whole ? Run{0, slots} : own;
    p.slots.ids.type == DType::int32 ? count<i32>(p.slots, run, own.first, counts)
                                     : count<i64>(p.slots, run, own.first, counts);
  }
  __syncthreads();

  if (args.pass == SortPass::count) {
    for (i32 expert = static_cast<i32>(threadIdx.x); expert < p.slots.experts;
         expert += static_cast<i32>(blockDim.x)) {
      p.histograms[blockIdx.x * p.slots.experts + expert] = counts.rest[expert];
    }
    return;
  }
  const i32 rows = scan(p, counts, counts.rest + p.slots.experts);
  if (p.zero_tail && threadIdx.x + kWarpSize >= blockDim.x) zero_tail(p, own, last_lane(rows));
  deal(p, own, counts.before);
  if (p.counters == nullptr || blockIdx.x != 0) return;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < sort_counters(p.slots.experts); i += blockDim.x) p.counters[i] = 0;
}

}  // namespace moiety
