// Each group's column sums, in two launches. In the first a warp sums a strip of one piece's columns, so a
// popular expert is spread over the whole GPU. In the second it adds up a strip of one group's pieces.
#include "configuration.h"  // generated: kSpec
#include "kernels/common/steps/sums.h"
#include "kernels/device/elements.cuh"
#include "kernels/device/groups.cuh"
#include "kernels/device/tasks.cuh"

namespace moiety {

constexpr int kLength = column_sum_strip(kSpec, ColumnSumPass::pieces) / kWarpSize;

// There are none if the number is unused.
MOIETY_DEVICE GroupRows rows_of_piece(const ColumnSumParams& p, i32 piece) {
  const Groups groups = p.grouping();
  i32 before = 0;
  for (i32 window = 0; window < p.groups && first_piece(window, before) <= piece; window += kWarpSize) {
    const i32 group = window + lane_index();
    const auto [start, end] = rows_of_entry(groups, group, groups.entry(group), before);
    const i32 index = piece - first_piece(group, start);
    const u32 owners = __ballot_sync(kAllLanes, index >= 0 && index < ceil_div(end - start, kPieceRows));
    if (owners != 0) {
      const int lane = __ffs(static_cast<int>(owners)) - 1;
      const i32 first =
          __shfl_sync(kAllLanes, start, lane) + __shfl_sync(kAllLanes, index, lane) * kPieceRows;
      return {first, lesser(first + kPieceRows, __shfl_sync(kAllLanes, end, lane))};
    }
    before = last_lane(end);
  }
  return {};
}

MOIETY_DEVICE void sum_piece(const ColumnSumParams& p, i32 piece, i32 column) {
  constexpr int kBatch = 16 / bytes_of(kSpec.input);  // rows in flight
  const GroupRows rows = rows_of_piece(p, piece);
  float sums[kLength] = {};
  for (i32 first = rows.begin; first < rows.end; first += kWarpSize) {
    // Lane j reads what row j needs, for the warp.
    i32 own_row = -1;
    float own_scale = 0;
    if (const i32 row = first + lane_index(); row < rows.end) {
      own_row = p.gather != nullptr ? p.gather[row] : row;
      own_scale = p.row_scale != nullptr ? p.row_scale[row] : 1;
    }
#pragma unroll 1
    for (int lane = 0; lane < lesser(rows.end - first, i32{kWarpSize}); lane += kBatch) {
      Elements<kSpec.input, kLength> values[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const i32 row = __shfl_sync(kAllLanes, own_row, lane + j);
        if (row >= 0 && column < p.columns) values[j].load(p.y, row, column);
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const float scale = __shfl_sync(kAllLanes, own_scale, lane + j);
#pragma unroll
        for (int i = 0; i < kLength; ++i) sums[i] += scale * values[j][i];
      }
    }
  }
  if (rows.begin < rows.end && column < p.columns)
    Elements<DType::fp32, kLength>::store({p.piece(piece), 0, 1}, 0, column, sums);
}

MOIETY_DEVICE void sum_group(const ColumnSumParams& p, i32 group, i32 column) {
  constexpr int kBatch = 16;  // pieces in flight
  const GroupRows rows = p.grouping().after(end_of_first(p.grouping(), group), group);
  const i32 pieces = ceil_div(rows.size(), kPieceRows);
  if (column >= p.columns) return;
  float sum = 0;
  for (i32 first = 0; first < pieces; first += kBatch) {
    const float* const from = p.piece(first_piece(group, rows.begin) + first) + column;
    float parts[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) parts[j] = first + j < pieces ? from[i64{j} * p.columns] : 0;
#pragma unroll
    for (const float part : parts) sum += part;
  }
  p.out.store(p.output, group, column, sum);
}

extern "C" __global__ void __launch_bounds__(kCappedColumnSumWarps* kWarpSize, 1)
    moiety_column_sums(const __grid_constant__ ColumnSumArguments arguments) {
  const ColumnSumParams& p = arguments.params;
  const bool by_piece = arguments.pass == ColumnSumPass::pieces;
  const i32 strip = column_sum_strip(kSpec, arguments.pass);
  const u32 strips = ceil_div(p.columns, strip);
  for_each_warp_task(u64{strips} * (by_piece ? first_piece(p.groups, p.rows) : p.groups), [&](u64 task) {
    const auto index = static_cast<i32>(task / strips);
    const i32 first_column = static_cast<i32>(task % strips) * strip;
    if (by_piece) return sum_piece(p, index, first_column + lane_index() * kLength);
    sum_group(p, index, first_column + lane_index());
  });
}

}  // namespace moiety
