#include "src/plan/launch.h"

#include <algorithm>

#include "kernels/common/formats/dequantize.h"
#include "kernels/common/steps/filled_rows.h"
#include "kernels/common/steps/route.h"
#include "kernels/lora/plan.h"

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

LaunchShape launch_shape(const LoraProblem& problem, const DeviceProfile& device) {
  constexpr int kMostBlocksPerSm = 32;  // beyond which a block takes one task after another
  const auto& [product, spec, rows, groups, adapters, width, shrunk_columns, max_sms] = problem;
  const i64 most = is_capped(max_sms, device) ? max_sms : kMostBlocksPerSm * device.sms;
  if (product == LoraProduct::gradient) {
    const i32 matrices = std::max(groups, 1);
    const int row_warps = lora::row_warps_for(rows, matrices);
    return {std::min(lora::gradient_tasks(adapters, matrices, width, shrunk_columns, row_warps), most),
            lora::kThreads, sizeof(lora::GradientSums)};
  }
  // A shrink's tiles are alike, and a block's first costs it a search through the offsets. So blocks stay.
  const i64 tiles = lora::shrink_tiles(rows, groups, shrunk_columns), resident = 2 * i64{device.sms};
  return {std::min({tiles * adapters, resident, most}), lora::kThreads, sizeof(lora::ShrinkSums)};
}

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
  constexpr int kRoutedRun = 8;  // tokens: two for each of an SM's schedulers
  if (problem.routes() && !problem.takes_two_passes()) return 1;
  const int blocks =
      std::clamp(problem.routes() ? ceil_div(problem.tokens, kRoutedRun) : ceil_div(problem.slots, kShortRun),
                 1, is_capped(problem.max_sms, device) ? problem.max_sms : device.sms);
  return problem.takes_two_passes()
             ? std::min(blocks, problem.scratch_words() / histogram_words(problem.experts))
             : blocks;
}

int most_sort_shared_bytes(const SortProblem& problem, const DeviceProfile& device) {
  return problem.routes() ? device.shared_limit(1) : sort_shared_bytes(kMaxExperts);
}

// Two blocks fit on an SM if they can, for those that only recode.
int routing_warps(const SortProblem& problem, const DeviceProfile& device) {
  if (!problem.routes()) return 0;
  const int fit = (device.shared_limit(2) - sort_shared_bytes(problem.experts)) /
                  route_warp_bytes(route_experts_per_lane(problem.router_experts));
  const int wanted = ceil_div(problem.tokens, sorting_blocks(problem, device));
  return std::clamp(std::min(wanted, fit), 1, kSortMaxThreads / kWarpSize);
}

LaunchShape launch_shape(const SortProblem& problem, const DeviceProfile& device) {
  const int routers = routing_warps(problem, device);
  const int warps =
      std::clamp(std::max(ceil_div(std::max(problem.slots, problem.experts), kWarpSize), routers), 1,
                 kSortMaxThreads / kWarpSize);
  const i64 side_tasks = std::max<i64>(problem.recoding ? tasks_of(*problem.recoding) : 0,
                                       problem.gate.present() ? problem.tokens : 0);
  // An SM holds one block of the most threads, and would idle between two. So its warps take several tasks.
  const i64 blocks = std::min<i64>(sorting_blocks(problem, device) + ceil_div<i64>(side_tasks, warps),
                                   device.sms * (kSortMaxThreads / kWarpSize / warps));
  return {is_capped(problem.max_sms, device) ? std::min<i64>(blocks, problem.max_sms) : blocks,
          warps * kWarpSize,
          sort_shared_bytes(problem.experts) +
              routers * route_warp_bytes(route_experts_per_lane(problem.router_experts))};
}

LaunchShape launch_shape(const SpreadProblem& problem, const DeviceProfile& device) {
  return share_among_warps(problem.slots, problem.max_sms, device);
}

// While the SMs have threads to spare, each takes one vector of one row, which has the least latency. Beyond
// that a thread takes a batch of vectors, and then a team takes a run of rows at a time.
reorder::Teams teams_of(const ReorderProblem& problem, const DeviceProfile& device) {
  using namespace reorder;
  constexpr i32 kLongestRun = 4;  // of sorted rows, so that those in flight are a small part of L2
  const i64 vectors = problem.places / ColumnOrder::kVectorPlaces;
  const i64 resident = i64{is_capped(problem.max_sms, device) ? problem.max_sms : device.sms} * kMostThreads;
  const i64 per_thread = std::max<i64>(ceil_div(vectors * problem.rows, resident), 1);
  const i64 threads = round_up<i64>(ceil_div(vectors, std::min<i64>(per_thread, kBatch)), kWarpSize);
  const auto most_run = static_cast<i32>(std::min<i64>(ceil_div<i64>(per_thread, kBatch), kWarpSize));
  const i32 top_k = std::max(problem.top_k, 1);
  return {static_cast<i32>(std::min<i64>(threads, kMostThreads)),
          problem.kind == Rows::sorted ? std::min(most_run, kLongestRun)
                                       : ceil_div(top_k, ceil_div(top_k, most_run))};
}

// A warp walks all the groups to find its rows, so by groups there are no more blocks than run at once.
LaunchShape launch_shape(const ReorderProblem& problem, const DeviceProfile& device) {
  using namespace reorder;
  constexpr int kUsualThreads = 256;
  const auto [threads, run] = teams_of(problem, device);
  const int top_k = std::max(problem.top_k, 1), row_bytes = staged_row_bytes(problem.columns);
  const i64 tasks = problem.kind == Rows::sorted ? ceil_div<i64>(problem.rows, run)
                                                 : i64{problem.rows} / top_k * ceil_div(top_k, run);
  const bool capped = is_capped(problem.max_sms, device);
  const int most_teams = std::min(
      {(capped ? kMostThreads : kUsualThreads) / threads, kMostTeams, device.shared_limit(1) / row_bytes});
  const int teams =
      static_cast<int>(std::clamp<i64>(capped ? tasks : tasks / device.sms, 1, std::max(most_teams, 1)));
  const i64 most = capped                         ? problem.max_sms
                   : problem.kind == Rows::groups ? device.sms * (kMostThreads / (teams * threads))
                                                  : tasks;
  return {std::min(ceil_div<i64>(tasks, teams), most), teams * threads, teams * row_bytes};
}

LaunchShape launch_shape(const RecodeProblem& problem, const DeviceProfile& device) {
  return share_among_warps(tasks_of(problem), problem.max_sms, device);
}

LaunchShape launch_shape(const SquaresProblem& problem, const DeviceProfile& device) {
  const auto& [spec, groups, rows, columns, max_sms] = problem;
  const i64 tasks = squares::Tasks::of(spec, groups, rows, columns).count();
  return {is_capped(max_sms, device) ? std::min<i64>(tasks, max_sms) : tasks, squares::kThreads,
          sizeof(squares::Shared)};
}

LaunchShape launch_shape(const DgluSquaresProblem& problem, const DeviceProfile& device) {
  const auto& [gemm, spec, groups, rows, columns, max_sms] = problem;
  const i64 tasks = i64{most_bands(rows, groups)} * (columns / squares::kSide);
  return {is_capped(max_sms, device) ? std::min<i64>(tasks, max_sms) : tasks, squares::kThreads,
          squares::kDgluSharedBytes};
}

// A block may fill its SM. So few rows leave half of the SMs to the GEMM that follows, which prefetches its
// weights meanwhile. The other half come near the memory's speed, should the rows be many after all.
LaunchShape launch_shape(const FilledRowsProblem& problem, const DeviceProfile& device) {
  constexpr int kFewTasks = 8;  // for a warp
  const i64 per_row = filled_row_tasks(problem.recoding, problem.columns);
  const i64 tasks = std::max<i64>(per_row * problem.rows, 1);
  const i64 warps = std::min<i64>(tasks, kFilledRowsThreads / kWarpSize);
  const i64 wanted =
      std::max<i64>(per_row * problem.expected_rows / (warps * kFewTasks), ceil_div(device.sms, 2));
  const i64 most = is_capped(problem.max_sms, device) ? problem.max_sms : device.sms;
  return {std::min({ceil_div(tasks, warps), wanted, most}), static_cast<int>(warps) * kWarpSize};
}

LaunchShape launch_shape(const CombineProblem& problem, const DeviceProfile& device) {
  return share_among_warps(i64{problem.tokens} * combine_parts(problem.spec, problem.tokens, problem.columns),
                           problem.max_sms, device);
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
