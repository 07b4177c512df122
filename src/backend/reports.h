// What a GPU's steps say of themselves, whether or not the GPU is there.
#pragma once

#include "src/backend/backend.h"
#include "src/plan/launch.h"
#include "src/plan/planner.h"
#include "src/plan/small_batch.h"
#include "src/plan/wgrad.h"

namespace moiety {

// Of a step that has only one kernel.
inline StepReport report_of(const LaunchShape& shape) {
  return {.family = "simt", .shared_bytes = shape.shared_bytes, .blocks = shape.blocks};
}

inline StepReport report_of(const GemmChoice& choice, const GemmProblem& problem) {
  const TacticReport& chosen = choice.tactic.report;
  return {.family = chosen.family,
          .tactic = chosen.name,
          .shared_bytes = chosen.shared_bytes,
          .tactics = choice.alternatives,
          .blocks = grid_blocks(choice.tactic, problem.rows, problem.groups, problem.columns())};
}

inline StepReport report_of(const WgradPlan& plan) {
  const TacticReport& chosen = plan.tactic().report;
  return {.family = chosen.family,
          .tactic = chosen.name,
          .shared_bytes = chosen.shared_bytes,
          .tactics = plan.alternatives(),
          .blocks = plan.main_shape().blocks};
}

// The alternatives are those of the sorted layer.
inline StepReport report_of(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const LaunchShape shape = launch_shape(problem, device);
  StepReport report{.family = "mma",
                    .tactic = kSmallBatchTactic,
                    .shared_bytes = shape.shared_bytes,
                    .blocks = shape.blocks};
  report.tactics.push_back({.name = report.tactic,
                            .family = report.family,
                            .shared_bytes = shape.shared_bytes,
                            .blocks_per_sm = 1});
  for (const Tactic& tactic : list_tactics(sorted_problem(problem), device))
    report.tactics.push_back(tactic.report);
  return report;
}

}  // namespace moiety
