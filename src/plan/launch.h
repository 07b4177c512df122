// The grids of the kernels around a layer's GEMMs.
#pragma once

#include "kernels/common/steps/moe_launch.h"
#include "kernels/common/steps/reorder.h"
#include "src/plan/device.h"
#include "src/plan/problem.h"

namespace moiety {

struct LaunchShape {
  i64 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Whether a cap leaves any SM free. A launch then has at most `max_sms` blocks.
inline bool is_capped(int max_sms, const DeviceProfile& device) {
  return max_sms > 0 && max_sms < device.sms;
}

// ptxas may read the tail of an array in shared memory as a whole vector.
constexpr int in_whole_vectors(int shared_bytes) { return round_up(shared_bytes, kVectorBytes); }

constexpr LaunchShape kUploadShape{1, kUploadThreads};

// The first of a sort's blocks. Any others only recode.
int sorting_blocks(const SortProblem& problem, const DeviceProfile& device);
// How many warps of each route, and the shared memory that any sort among so many experts may take.
int routing_warps(const SortProblem& problem, const DeviceProfile& device);
int most_sort_shared_bytes(const SortProblem& problem, const DeviceProfile& device);

reorder::Teams teams_of(const ReorderProblem& problem, const DeviceProfile& device);

LaunchShape launch_shape(const LoraProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const RouteProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const SortProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const SpreadProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const ReorderProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const RecodeProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const SquaresProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const DgluSquaresProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const FilledRowsProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const CombineProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const ColumnSumProblem& problem, const DeviceProfile& device,
                         ColumnSumPass pass = ColumnSumPass::pieces);
LaunchShape launch_shape(const RowSumProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const RouteGradientProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const DequantizeStepProblem& problem, const DeviceProfile& device);

}  // namespace moiety
