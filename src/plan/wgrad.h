// The ways to run a wgrad on a GPU, and the choice among them.
#pragma once

#include <string_view>
#include <vector>

#include "src/plan/choice.h"

namespace moiety {

// Every tactic, fitted to this problem and device, and priced. Those that cannot run say why.
std::vector<WgradTactic> list_tactics(const WgradProblem& problem, const DeviceProfile& device);

// Whether the named tactic can run it, or with no name one that may be chosen. That is in doubt only for a
// quantized problem.
bool has_tactic_for(const WgradProblem& problem, const DeviceProfile& device, std::string_view name);

// Where each array of wgrad::Arguments starts in the scratch memory. The counts are at 0.
struct WgradScratch {
  size_t unordered, segments, splits, banded, partials, bytes;
};

class WgradPlan {
 public:
  // An empty `name` takes the fastest tactic.
  WgradPlan(const WgradProblem& problem, const DeviceProfile& device, std::string_view name);

  const WgradProblem& problem() const { return problem_; }
  const Choice<WgradTactic>& choice() const { return choice_; }

  // The most rows in a segment, when a call has `rows` in all.
  i32 longest_segment(i32 rows) const;
  bool may_split(i32 rows) const { return longest_segment(rows) < rows; }
  WgradScratch scratch() const;

  LaunchShape segments_shape() const;
  // Any tactic can work on the segments that were cut for the chosen one.
  i64 main_blocks(const WgradTactic& tactic) const;
  LaunchShape sum_shape() const;

 private:
  i32 most_partials() const;

  WgradProblem problem_;
  Choice<WgradTactic> choice_;
  int most_blocks_;  // of the launch that sums
};

}  // namespace moiety
