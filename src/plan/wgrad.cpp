#include "src/plan/wgrad.h"

#include <algorithm>

#include "src/plan/cost.h"

namespace moiety {
namespace {

using namespace wgrad;

// A tile of the longest segment takes at most this part of a block's fair share of the work. Since the
// longest come first, the blocks then finish close together.
constexpr i64 kSegmentsPerShare = 2;
// A shorter one would take longer to store and add than to multiply.
constexpr i32 kShortestCut = 1024;

i32 longest_segment_of(const WgradTactic& tactic, i32 rows) {
  const i64 cuts = kSegmentsPerShare * tactic.clusters;
  return static_cast<i32>(std::max<i64>(ceil_div(rows * std::min(tactic.tiles, cuts), cuts), kShortestCut));
}

}  // namespace

std::vector<WgradTactic> list_tactics(const WgradProblem& problem, const DeviceProfile& device) {
  const auto [m, n] = extents_of(problem);
  std::vector<WgradTactic> tactics = tactics_of_families(&Family::wgrad_tactics, problem, device);
  for (WgradTactic& tactic : tactics) {
    tactic.tiles = ceil_div<i64>(m, i64{tactic.tile_m} * tactic.cluster) * ceil_div<i64>(n, tactic.tile_n);
    tactic.clusters = resident_blocks(tactic.report, problem.max_sms, device) / tactic.cluster;
    if (tactic.refused()) continue;
    tactic.report.estimated_seconds =
        estimate(problem, tactic, longest_segment_of(tactic, problem.rows), device).seconds;
  }
  return tactics;
}

bool has_tactic_for(const WgradProblem& problem, const DeviceProfile& device, std::string_view name) {
  return std::ranges::any_of(list_tactics(problem, device), [&](const WgradTactic& tactic) {
    return name.empty() ? tactic.report.is_eligible() : tactic.report.name == name && !tactic.refused();
  });
}

WgradPlan::WgradPlan(const WgradProblem& problem, const DeviceProfile& device, std::string_view name)
    : problem_(problem),
      choice_(
          choose_among(list_tactics(problem, device), name, [](const auto&, const auto&) { return true; })),
      most_blocks_(is_capped(problem.max_sms, device) ? problem.max_sms : 8 * device.sms) {
  const i64 tiles = choice_.unclustered.value_or(choice_.tactic).tiles;
  if (tiles > kMaxExtent / std::max(problem.groups + most_partials(), 1))  // tasks are counted in 32 bits
    fail(MOIETY_BAD_VALUE, "out has shape [", problem.groups, ", ", problem.n, ", ", problem.k,
         "]; expected one that fits in memory, of at most ", kMaxExtent, " tiles");
}

i32 WgradPlan::longest_segment(i32 rows) const { return longest_segment_of(choice_.tactic, rows); }

// A group that is cut has segments over half the longest.
i32 WgradPlan::most_partials() const {
  const WgradTactic& tactic = choice_.tactic;
  if (!may_split(problem_.rows) || tactic.tiles == 0) return 0;
  return static_cast<i32>(std::min<i64>(2 * kSegmentsPerShare * tactic.clusters / tactic.tiles,
                                        2 * i64{problem_.rows} / kShortestCut));
}

WgradScratch WgradPlan::scratch() const {
  const size_t partials = most_partials();
  const size_t segment_bytes = (problem_.groups + partials) * sizeof(Segment);
  WgradScratch scratch{.unordered = sizeof(Counts)};
  scratch.segments = scratch.unordered + segment_bytes;
  scratch.splits = scratch.segments + segment_bytes;
  scratch.banded = scratch.splits + partials * sizeof(Split);
  const size_t banded = problem_.spec.is_quantized() ? problem_.groups : 0;
  scratch.partials = round_up<size_t>(scratch.banded + banded * sizeof(plain_rows::Group), kCacheLineBytes);
  scratch.bytes = scratch.partials + partials * problem_.n * problem_.k * sizeof(float);
  return scratch;
}

LaunchShape WgradPlan::segments_shape() const {
  return {1, kSegmentThreads, in_whole_vectors(segment_shared_bytes(problem_.groups + most_partials()))};
}

i64 WgradPlan::main_blocks(const WgradTactic& tactic) const {
  const i64 tasks = tactic.tiles * (problem_.groups + most_partials());
  return std::min<i64>(tasks, tactic.clusters) * tactic.cluster;
}

LaunchShape WgradPlan::sum_shape() const {
  return {std::min<i64>(ceil_div<i64>(i64{problem_.n} * problem_.k, kSumThreads), most_blocks_), kSumThreads};
}

}  // namespace moiety
