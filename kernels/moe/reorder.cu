// Puts rows' columns in their experts' order. A team of warps stages a row in shared memory, and picks from
// it the columns of each row that it writes. So global memory sees only whole vectors, and a token is read
// once for all its slots. A team meets at a barrier of its own, before it picks and after.
#include "kernels/common/steps/reorder.h"
#include "kernels/device/groups.cuh"
#include "kernels/device/staged_row.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/cache.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::reorder {

constexpr u32 kLength = ColumnOrder::kVectorPlaces;
constexpr u32 kLineLength = kCacheLineBytes / sizeof(u16);

class Team {
 public:
  explicit MOIETY_DEVICE Team(const Arguments& args)
      : p_(args.params),
        threads_(args.teams.threads),
        index_(threadIdx.x / threads_),
        thread_(threadIdx.x % threads_),
        row_{index_ * staged_row_bytes(p_.order.columns), static_cast<u32>(p_.order.columns)} {
    if (thread_ == 0) row_.write_zeros();
  }

  MOIETY_DEVICE u32 first_task() const { return blockIdx.x * (blockDim.x / threads_) + index_; }
  MOIETY_DEVICE u32 all_teams() const { return gridDim.x * (blockDim.x / threads_); }

  // Of a contiguous row of x.
  MOIETY_DEVICE void prefetch(i32 row) const {
    if (thread_ * kLineLength < row_.columns)
      ptx::prefetch_line(p_.x.address(DType::bf16, row, thread_ * kLineLength));
  }

  // Stages a row of x. Meanwhile it asks for the order of the expert that it will be written for first.
  MOIETY_DEVICE void read(i32 row, i32 expert) const {
    if (thread_ * kLineLength < static_cast<u32>(p_.order.places))
      ptx::prefetch_line(p_.order.column_of_place(expert) + thread_ * kLineLength);
    const auto* const from = reinterpret_cast<const u16*>(p_.x.address(DType::bf16, row, 0));
    const bool aligned = p_.x.column_stride == 1 && reinterpret_cast<u64>(from) % kVectorBytes == 0;
    const u32 whole = aligned ? row_.columns / kLength : 0;
    ptx::wait_for_previous_kernel();
    sync();
    copy_vectors(reinterpret_cast<const uint4*>(from), whole);
    for (u32 column = whole * kLength + thread_; column < row_.columns; column += threads_)
      reinterpret_cast<u16*>(&row_.vector(0))[column] = from[column * p_.x.column_stride];
    sync();
  }

  MOIETY_DEVICE void write(i32 row, i32 expert) const {
    auto* const to = reinterpret_cast<uint4*>(p_.out.address(DType::bf16, row, 0));
    const auto* const order = reinterpret_cast<const uint4*>(p_.order.column_of_place(expert));
    const u32 count = p_.order.places / kLength;
#pragma unroll 1
    for (u32 first = thread_; first < count; first += kBatch * threads_) {
      uint4 entries[kBatch];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) entries[i] = order[lesser(first + i * threads_, count - 1)];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        if (first + i * threads_ < count) to[first + i * threads_] = row_.at(entries[i]);
      }
    }
  }

 private:
  MOIETY_DEVICE void sync() const { ptx::sync_threads(1 + index_, threads_); }

  MOIETY_DEVICE void copy_vectors(const uint4* from, u32 count) const {
#if __CUDA_ARCH__ >= 800
#pragma unroll 1
    for (u32 index = thread_; index < count; index += threads_)
      ptx::copy_vector(shared_at(row_.offset_of(index)), from + index, false);
    ptx::wait_for_copies();
#else
    for (u32 index = thread_; index < count; index += threads_) row_.vector(index) = from[index];
#endif
  }

  const Params& p_;
  u32 threads_, index_, thread_;
  StagedRow row_;
};

// A task is a run of one token's slots. Each warp looks them up for itself, a lane for each.
MOIETY_DEVICE void take_tokens(const Params& p, u32 run, const Team& team) {
  const u32 top_k = p.slots.top_k, runs = ceil_div(top_k, run);
  for (u32 task = team.first_task(); task < p.slots.tokens * runs; task += team.all_teams()) {
    const u32 token = task / runs, choice = task % runs * run + lane_index();
    const bool exists = static_cast<u32>(lane_index()) < run && choice < top_k;
    const i32 row = exists ? p.row_of_slot[token * top_k + choice] : -1;
    const i32 expert = exists ? p.slots.expert(token, choice) : -1;
    const u32 local = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll 1
    for (u32 left = local; left != 0; left &= left - 1) {
      const int lane = __ffs(static_cast<int>(left)) - 1;
      const i32 own_row = __shfl_sync(kAllLanes, row, lane),
                own_expert = __shfl_sync(kAllLanes, expert, lane);
      if (left == local) team.read(static_cast<i32>(token), own_expert);
      team.write(own_row, own_expert);
    }
  }
}

// A task is a run of rows, whose groups the lanes search for. The last rows come first: the GEMM before has
// left those in L2, and the one after starts with the first.
MOIETY_DEVICE void take_sorted(const Params& p, u32 run, const Team& team) {
  const auto* const ends = static_cast<const i32*>(p.groups.source.data);
  for (u32 task = team.first_task(); task < ceil_div<u32>(p.groups.rows, run); task += team.all_teams()) {
    const i32 last = p.groups.rows - 1 - static_cast<i32>(task * run), row = last - lane_index();
    i32 group = 0;
    for (i32 step = 1 << (kWarpSize - 1 - __clz(p.groups.count)); step > 0; step /= 2) {
      if (group + step <= p.groups.count && ends[group + step - 1] <= row) group += step;
    }
    const bool used = static_cast<u32>(lane_index()) < run && row >= 0 && group < p.groups.count;
#pragma unroll 1
    for (u32 left = __ballot_sync(kAllLanes, used); left != 0; left &= left - 1) {
      const int lane = __ffs(static_cast<int>(left)) - 1;
      const i32 expert = __shfl_sync(kAllLanes, group, lane);
      if (left >> lane > 1) team.prefetch(last - lane - 1);
      team.read(last - lane, expert);
      team.write(last - lane, expert);
    }
  }
}

// A task is a row. Each warp holds a window of 32 groups, one in each lane.
MOIETY_DEVICE void take_groups(const Groups& groups, const Team& team) {
  u32 task = team.first_task();  // counted from the window's first row
  for (i32 first = 0, before = groups.start(); first < groups.count; first += kWarpSize) {
    const i32 group = first + lane_index();
    const GroupRows rows = rows_of_entry(groups, group, groups.entry(group), before);
    const u32 through_lane = running_sum(rows.size()), tasks = last_lane(through_lane);
    for (; task < tasks; task += team.all_teams()) {
      const int lane = __popc(__ballot_sync(kAllLanes, through_lane <= task));
      const i32 row = __shfl_sync(kAllLanes, rows.end - static_cast<i32>(through_lane - task), lane);
      team.read(row, first + lane);
      team.write(row, first + lane);
    }
    task -= tasks;
    before = last_lane(rows.end);
  }
}

// Either way, the next kernel can count on everything before this one being complete, but for x.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    moiety_reorder(const __grid_constant__ Arguments args) {
  const Params& p = args.params;
  const Team team(args);
  if (!p.only_x_pending) ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  switch (p.rows) {
    case Rows::groups: take_groups(p.groups, team); break;
    case Rows::sorted: take_sorted(p, args.teams.run, team); break;
    case Rows::tokens: take_tokens(p, args.teams.run, team);
  }
  ptx::wait_for_previous_kernel();
}

}  // namespace moiety::reorder
