#include "src/plan/launch.h"

#include <algorithm>

#include "kernels/common/formats/dequantize.h"
#include "kernels/common/steps/route.h"

namespace moiety {
namespace {

LaunchShape share_among_warps(i64 tasks, int max_sms, const DeviceProfile& device,
                              int capped_warps = kCappedRowKernelWarps) {
  if (!is_capped(max_sms, device)) return {ceil_div<i64>(tasks, kRowKernelWarps), kRowKernelThreads};
  return {std::min<i64>(ceil_div<i64>(tasks, capped_warps), max_sms), capped_warps * kWarpSize};
}

i64 tasks_of(const RecodeProblem& problem) {
  return i64{problem.rows} * recode::tasks_per_row(problem.spec, problem.columns);
}

}  // namespace

LaunchShape launch_shape(const RouteProblem& problem, const DeviceProfile& device) {
  const int per_lane = route_experts_per_lane(problem.experts);
  const int warps = route_warps(per_lane);
  const int blocks = ceil_div(problem.tokens, warps);
  return {is_capped(problem.max_sms, device) ? std::min(blocks, problem.max_sms) : blocks, warps * kWarpSize,
          warps * route_warp_bytes(per_lane)};
}

int sorting_blocks(const SortProblem& problem, const DeviceProfile& device) {
  // A block's warps deal its run one after another, so runs are short until the SMs run out.
  constexpr int kShortRun = 4 * kWarpSize;
  const auto& [slots, experts, max_sms, recoding] = problem;
  const int blocks =
      std::clamp(ceil_div(slots, kShortRun), 1, is_capped(max_sms, device) ? max_sms : device.sms);
  return sorts_in_two_passes(slots, experts) ? std::min(blocks, sort_scratch_words(slots) / experts) : blocks;
}

LaunchShape launch_shape(const SortProblem& problem, const DeviceProfile& device) {
  const auto& [slots, experts, max_sms, recoding] = problem;
  const int warps = std::clamp(ceil_div(std::max(slots, experts), kWarpSize), 1, kSortMaxThreads / kWarpSize);
  const i64 blocks =
      sorting_blocks(problem, device) + (recoding ? ceil_div<i64>(tasks_of(*recoding), warps) : 0);
  return {is_capped(max_sms, device) ? std::min<i64>(blocks, max_sms) : blocks, warps * kWarpSize,
          in_whole_vectors(sort_shared_bytes(experts))};
}

LaunchShape launch_shape(const SpreadProblem& problem, const DeviceProfile& device) {
  return share_among_warps(problem.slots, problem.max_sms, device);
}

LaunchShape launch_shape(const RecodeProblem& problem, const DeviceProfile& device) {
  return share_among_warps(tasks_of(problem), problem.max_sms, device);
}

LaunchShape launch_shape(const CombineProblem& problem, const DeviceProfile& device) {
  const i64 segments = ceil_div(problem.columns, combine_segment(problem.spec));
  return share_among_warps(problem.tokens * segments, problem.max_sms, device);
}

LaunchShape launch_shape(const ColumnSumProblem& problem, const DeviceProfile& device, ColumnSumPass pass) {
  const auto [spec, rows, groups, columns, max_sms] = problem;
  const i32 pieces = rows > 0 && groups > 0 ? first_piece(groups, rows) : 0;
  const i64 strips = ceil_div(columns, column_sum_strip(spec, pass));
  return share_among_warps(strips * (pass == ColumnSumPass::pieces ? pieces : groups), max_sms, device,
                           kCappedColumnSumWarps);
}

LaunchShape launch_shape(const RowSumProblem& problem, const DeviceProfile& device) {
  return share_among_warps(row_sum_tasks(problem.spec, problem.slots), problem.max_sms, device);
}

LaunchShape launch_shape(const RouteGradientProblem& problem, const DeviceProfile& device) {
  return share_among_warps(problem.tokens, problem.max_sms, device);
}

LaunchShape launch_shape(const DequantizeStepProblem& problem, const DeviceProfile& device) {
  constexpr int kMostBlocksPerSm = 64;  // beyond which warps take one unit after another
  const i64 units =
      i64{problem.experts} * ceil_div(problem.n, packed::kRows) * ceil_div(problem.k, packed::kDepth);
  const int most = is_capped(problem.max_sms, device) ? problem.max_sms : kMostBlocksPerSm * device.sms;
  return {std::min<i64>(ceil_div<i64>(units, dequantize::kThreads / kWarpSize), most), dequantize::kThreads};
}

}  // namespace moiety
