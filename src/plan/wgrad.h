// The ways to run a wgrad on a GPU, and the choice among them.
#pragma once

#include <string_view>
#include <variant>
#include <vector>

#include "kernels/common/plans/wgrad_plan.h"
#include "src/plan/launch.h"

namespace moiety {

struct WgradTactic {
  std::variant<wgrad::WgmmaTactic, wgrad::MmaTactic, wgrad::SimtTactic> kernel;
  TacticReport report;
  int threads, cluster;
  i64 tiles;     // of one group, each for a whole cluster
  int clusters;  // that can be resident
};

// Every tactic, the fastest first. Those that cannot run say why.
std::vector<WgradTactic> list_wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device);

// Where each array of wgrad::Arguments starts in the scratch memory. The counts are at 0.
struct WgradScratch {
  size_t unordered, segments, splits, partials, bytes;
};

class WgradPlan {
 public:
  // An empty `name` takes the fastest tactic.
  WgradPlan(const WgradProblem& problem, const DeviceProfile& device, std::string_view name);

  const WgradProblem& problem() const { return problem_; }
  const WgradTactic& tactic() const { return tactic_; }
  const std::vector<TacticReport>& alternatives() const { return alternatives_; }

  // The most rows in a segment, when a call has `rows` in all.
  i32 longest_segment(i32 rows) const;
  bool may_split(i32 rows) const { return longest_segment(rows) < rows; }
  WgradScratch scratch() const;

  LaunchShape segments_shape() const;
  LaunchShape main_shape() const;
  LaunchShape sum_shape() const;

 private:
  i32 most_partials() const;

  WgradProblem problem_;
  WgradTactic tactic_;
  std::vector<TacticReport> alternatives_;
  int most_blocks_;  // of the launch that sums
};

}  // namespace moiety
