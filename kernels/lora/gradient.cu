// The gradient of an adapter's factor: shrunk.T @ x over each expert's rows, for any card.
//
// All warps have one role. A block takes a few strips of one matrix's columns by one step of its rank, and
// the warps of a strip share out the rows. Their sums meet in shared memory and are added in order. Another
// adapter's rows are not read. The rows are mma.sync's K, so a lane loads a run of each of four rows, and
// takes a quad across them.
#include "kernels/device/groups.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/lora/fragments.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::lora {

constexpr int kStepRows = 4 * kRowLanes;  // of one instruction
static_assert(kGradientColumns == kHalfRows * kRunLength);

// The rank is on the M side. Sum i of instruction j is of the strip's column 8 * (its N) + j.
using Sums = float[kRunLength][4];

struct Strip {
  i32 shrunk_column, first_column, expert, adapter;
  int row_warps;

  // Strips that read the same x follow each other, and so meet it in L2.
  MOIETY_DEVICE Strip(const LoraStepParams& p, i64 task, int warps) : row_warps(warps) {
    const auto take = [&](i32 count) {
      const auto index = static_cast<i32>(task % count);
      task /= count;
      return index;
    };
    shrunk_column = take(p.lora.shrunk_columns() / kRankStep) * kRankStep;
    first_column = take(ceil_div(p.lora.width, block_columns(warps))) * block_columns(warps);
    expert = take(p.most_matrices());
    adapter = static_cast<i32>(task);
  }

  // The block's `index`th.
  MOIETY_DEVICE Strip operator+(int index) const {
    Strip strip = *this;
    strip.first_column += index * kGradientColumns;
    return strip;
  }
};

// Of 32 rows from `first` on. Each lane brings one's row of x as `own_source`, or -1 to leave it out.
MOIETY_DEVICE void add_rows(Sums& sums, const LoraStepParams& p, const Strip& strip, int part, i32 first,
                            i32 own_source) {
  constexpr int kSteps = kWarpSize / kStepRows;
  const int own_row = lane_index() / kRowLanes;
  const char* const first_shrunk =
      p.lora.shrunk.address(kShrunk, first, 0) + (strip.shrunk_column + own_row) * bytes_of(kShrunk);
  RowRun x[kSteps][4];
  u32 shrunk[kSteps][2][4];
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int step = i / 4, row = step * kStepRows + lane_index() % kRowLanes * 4 + i % 4;
    const i32 source = __shfl_sync(kAllLanes, own_source, row);
    x[step][i % 4].load(kShrunk, kSpec.x_storage, p.x, source, strip.first_column + own_row * kRunLength,
                        source >= 0 ? p.lora.width : 0,
                        [&](i32 column) { return p.lora.place_of(kSpec.lora, part, column); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i32 distance = row * p.lora.shrunk_columns() + half * kHalfRows;
      shrunk[step][half][i % 4] = source >= 0 ? load_bits(kShrunk, first_shrunk, distance) : 0;
    }
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Quad upper = Quad::of(kShrunk, [&](int row) { return shrunk[step][0][row]; });
    const Quad lower = Quad::of(kShrunk, [&](int row) { return shrunk[step][1][row]; });
#pragma unroll
    for (int column = 0; column < kRunLength; ++column)
      multiply(sums[column], upper, lower,
               Quad::of(kShrunk, [&](int row) { return x[step][row].bits(column); }));
  }
}

// Neighbouring threads go along whichever dimension is closer in memory.
MOIETY_DEVICE void store_strip(const GradientSums& shares, int first_warp, const LoraParams& lora,
                               const Strip& strip, int part) {
  const DType type = factor_type(part);
  const LoraFactor& factor = lora.factors[part];
  const Matrix out = factor.matrix(type, strip.adapter, strip.expert);
  const bool along_rank = llabs(out.row_stride) < llabs(out.column_stride);
  const int thread = static_cast<int>(threadIdx.x);
  const int rank = along_rank ? thread % kRankStep : thread / kGradientColumns;
  const int column = along_rank ? thread / kRankStep : thread % kGradientColumns;
  const int rank_step = along_rank ? 0 : kThreads / kGradientColumns,
            column_step = along_rank ? kThreads / kRankStep : 0;

  constexpr int kTurns = kGradientColumns * kRankStep / kThreads;
  float sums[kTurns] = {};
#pragma unroll 1
  for (int warp = first_warp; warp < first_warp + strip.row_warps; ++warp) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) sums[i] += shares[warp][column + i * column_step][rank + i * rank_step];
  }
  const Matrix own{out.address(type, strip.shrunk_column + rank - factor.offset, strip.first_column + column),
                   out.index(rank_step, column_step)};
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    if (factor.holds(strip.shrunk_column + rank + i * rank_step) &&
        strip.first_column + column + i * column_step < lora.width)
      own.store(type, i, 0, sums[i]);
  }
}

MOIETY_DEVICE void differentiate_strip(const LoraStepParams& p, const Strip& strip, int part) {
  const bool is_shared = p.lora.factors[part].expert_stride == 0;
  if (strip.expert >= (is_shared ? 1 : p.groups)) return;
  const Groups groups = p.grouping();
  const i32 before = end_of_first(groups, is_shared ? p.groups : strip.expert);
  const GroupRows rows = is_shared ? GroupRows{0, before} : groups.after(before, strip.expert);

  const int lane = lane_index(), warp = warp_index();
  Sums sums = {};
  const Strip own = strip + warp / strip.row_warps;
  const i32 step = strip.row_warps * kWarpSize, end = own.first_column < p.lora.width ? rows.end : 0;
  const auto source_of = [&](i64 row) {
    const bool counts = row < end && p.lora.adapter_of(kSpec.lora, static_cast<i32>(row)) == strip.adapter;
    return counts ? p.row_of_x(static_cast<i32>(row)) : -1;
  };
  i64 first = rows.begin + i64{warp % strip.row_warps} * kWarpSize;
#pragma unroll 1
  for (i32 source = source_of(first + lane); first < end; first += step) {
    const i32 next = source_of(first + step + lane);  // which is in flight with these rows
    if (__any_sync(kAllLanes, source >= 0)) add_rows(sums, p, own, part, static_cast<i32>(first), source);
    source = next;
  }

  auto& shares = *reinterpret_cast<GradientSums*>(shared_memory);
#pragma unroll
  for (int i = 0; i < 4 * kRunLength; ++i) {
    const int column = (lane % kRowLanes * 2 + i % 2) * kRunLength + i / 4;
    shares[warp][column][i / 2 % 2 * kHalfRows + lane / kRowLanes] = sums[i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll 1
  for (int index = 0; index * strip.row_warps < kWarps; ++index)
    store_strip(shares, index * strip.row_warps, p.lora, strip + index, part);
  __syncthreads();  // before the next strip's sums replace these
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    moiety_lora_gradient(const __grid_constant__ LoraStepParams p) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const bool any_shared = (kSpec.lora.has(0) && p.lora.factors[0].expert_stride == 0) ||
                          (kSpec.lora.has(1) && p.lora.factors[1].expert_stride == 0);
  const int row_warps = row_warps_for(p.rows, any_shared ? 1 : p.most_matrices());
  const i64 tasks = gradient_tasks(p.lora.adapter_count, p.most_matrices(), p.lora.width,
                                   p.lora.shrunk_columns(), row_warps);
  for (i64 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Strip strip(p, task, row_warps);
#pragma unroll
    for (int part = 0; part < kLoraParts; ++part) {
      if (has_part(part) && p.lora.factors[part].holds(strip.shrunk_column))
        differentiate_strip(p, strip, part);
    }
  }
}

}  // namespace moiety::lora
