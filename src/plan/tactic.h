// The ways to run a grouped GEMM on a GPU, and which of them can run a given problem.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "kernels/common/plans/mma_plan.h"
#include "kernels/common/plans/simt_plan.h"
#include "kernels/common/plans/wgmma_plan.h"
#include "src/plan/device.h"
#include "src/plan/problem.h"

namespace moiety {

struct Tactic {
  std::variant<wgmma::Tactic, mma::Tactic, simt::Tactic> kernel;
  TacticReport report;
  TileShape tile;  // of one cluster
  int threads, cluster;
  int k_parts = 1;      // 1, or `cluster` if that splits K and not the tokens
  int most_blocks;      // of a launch
  int resident_blocks;  // on the whole device, or within the problem's SM cap
  i32 row_sum_parts;    // see GemmParams::row_sums

  bool refused() const { return !report.refused.empty(); }
};

// Every tactic, fitted to this problem and device. Those that cannot run say why.
std::vector<Tactic> list_tactics(const GemmProblem& problem, const DeviceProfile& device);

// How many blocks to launch: the most that it may, unless there cannot be that many tiles.
int grid_blocks(const Tactic& tactic, i32 rows, i32 groups, i32 columns);

}  // namespace moiety
