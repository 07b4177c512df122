#include "src/plan/planner.h"

#include "src/plan/cost.h"

namespace moiety {
namespace {

// Whether a call that names this tactic, or none, can end up with it.
bool may_take(const GemmTactic& tactic, std::string_view name) {
  return name.empty() ? tactic.report.is_eligible() : !tactic.refused() && tactic.report.name == name;
}

const Family& family_of(const GemmTactic& tactic) {
  return *std::ranges::find(families(), tactic.report.family, &Family::name);
}

// Any one tactic adds in the same order for every batch. But the choice varies with the batch, so it must
// stay among tactics that add alike. Which tactics can run does not depend on the batch.
void keep_one_order(std::vector<GemmTactic>& tactics, std::string_view name) {
  const auto model =
      std::ranges::find_if(tactics, [&](const GemmTactic& tactic) { return may_take(tactic, name); });
  if (model == tactics.end()) return;
  for (GemmTactic& tactic : tactics) {
    if (tactic.refused() ||
        (tactic.report.family == model->report.family && tactic.k_parts == model->k_parts))
      continue;
    tactic.report.refused = concat("adds in another order than ", model->report.name,
                                   ", so a batch-invariant call takes it only by name");
  }
}

// A tactic is fitted to its problem, and must come out as one kernel for both parts.
void keep_fit_for_shared(std::vector<GemmTactic>& tactics, const GemmProblem& problem,
                         const DeviceProfile& device) {
  const std::vector<GemmTactic> others =
      tactics_of_families(&Family::gemm_tactics, problem.shared_part(), device);
  for (size_t index = 0; index < tactics.size(); ++index) {
    GemmTactic& tactic = tactics[index];
    if (tactic.refused()) continue;
    tactic.report.refused = others[index].report.refused;
    if (!tactic.refused() &&
        tactic.kernel->source().configuration != others[index].kernel->source().configuration)
      tactic.report.refused = "needs another kernel for the shared expert's shape";
  }
}

// A GEMM's rows may lie in any of its groups.
struct Extent {
  i32 rows, groups, columns;

  i64 most_tiles(const TileShape& tile) const {
    return (i64{std::min(groups, rows)} + rows / tile.max_rows) * ceil_div(columns, tile.columns);
  }
};

int grid_blocks(const GemmTactic& tactic, Extent routed, Extent shared, i32 expected_rows) {
  i64 clusters = routed.most_tiles(tactic.tile);
  if (expected_rows > 0) {
    routed.rows = expected_rows;
    clusters = std::min(
        clusters, std::max<i64>(routed.most_tiles(tactic.tile), tactic.resident_blocks / tactic.cluster));
  }
  clusters += shared.most_tiles(tactic.tile);
  return static_cast<int>(std::clamp<i64>(clusters, 1, tactic.most_blocks / tactic.cluster)) * tactic.cluster;
}

// The other way with transposed weights is to dequantize them for any family. That takes a workspace, so it
// must be much faster, as it is where the card's fastest family does not take them as they are.
void weigh_against_dequantizing(std::vector<GemmTactic>& tactics, const GemmProblem& problem,
                                const DeviceProfile& device) {
  constexpr double kWorthWorkspace = 1.5;
  const GemmProblem plain = problem.dequantized();
  const GemmTactic other = fastest(list_tactics(plain, device));
  if (family_of(other).takes_transposed) return;
  const double writing =
      1.0 * plain.groups * plain.n * plain.k * bytes_of(plain.spec.input) / device.memory_bytes_per_second;
  for (GemmTactic& tactic : tactics) {
    if (tactic.report.is_eligible() &&
        tactic.report.estimated_seconds > kWorthWorkspace * (writing + other.report.estimated_seconds))
      tactic.report.withheld = concat("is much slower than dequantizing the weights for ", other.report.name);
  }
}

}  // namespace

std::vector<GemmTactic> list_tactics(const GemmProblem& problem, const DeviceProfile& device,
                                     std::string_view name) {
  // Clusters that split K cannot draw tiles, and how many are resident depends on how a card's SMs are
  // grouped. So each tile gets its own, and the GPU deals them out.
  constexpr int kLongestGrid = 1 << 16;
  std::vector<GemmTactic> tactics = tactics_of_families(&Family::gemm_tactics, problem, device);
  if (problem.spec.joins_shared) keep_fit_for_shared(tactics, problem, device);
  if (problem.batch_invariant) keep_one_order(tactics, name);
  for (GemmTactic& tactic : tactics) {
    if (problem.spec.transposed && !tactic.refused() && !family_of(tactic).takes_transposed)
      tactic.report.refused = "needs the weights to be dequantized first, as they are if it is named";
    tactic.resident_blocks = resident_blocks(tactic.report, problem.max_sms, device);
    tactic.most_blocks =
        tactic.k_parts > 1 && !is_capped(problem.max_sms, device) ? kLongestGrid : tactic.resident_blocks;
    if (!tactic.refused()) tactic.report.estimated_seconds = estimate(problem, tactic, device).seconds;
  }
  if (problem.spec.transposed) weigh_against_dequantizing(tactics, problem, device);
  return tactics;
}

GemmChoice choose_tactic(const GemmProblem& problem, const DeviceProfile& device, std::string_view name) {
  const auto can_replace = [&](const GemmTactic& planned, const GemmTactic& other) {
    return !problem.spec.gradient.sums_rows || other.row_sum_parts == planned.row_sum_parts;
  };
  GemmChoice choice{choose_among(list_tactics(problem, device, name), name, can_replace)};
  // With one wave there is nothing to share out.
  choice.wants_tile_counter = choice.tactic.draws_tiles && estimate(problem, choice.tactic, device).waves > 1;
  return choice;
}

bool has_tensor_cores_for(const GemmProblem& problem, const DeviceProfile& device, std::string_view name) {
  return std::ranges::any_of(list_tactics(problem, device, name), [&](const GemmTactic& tactic) {
    return may_take(tactic, name) && family_of(tactic).uses_tensor_cores;
  });
}

std::string why_not_like_mma(const GemmProblem& problem, const DeviceProfile& device) {
  if (!problem.batch_invariant) return {};
  const Family& family = family_of(fastest(list_tactics(problem, device)));
  if (family.adds_like_mma || !family.uses_tensor_cores) return {};
  return concat("may add in another order than the ", family.name, " family, which larger batches take");
}

int grid_blocks(const GemmTactic& tactic, const GemmProblem& problem) {
  const auto extent_of = [](const GemmProblem& part) {
    return Extent{part.rows, part.groups, part.columns()};
  };
  return grid_blocks(tactic, extent_of(problem), extent_of(problem.shared_part()), problem.expected_rows);
}

int grid_blocks(const GemmTactic& tactic, const GemmProblem& planned, const GemmParams& call) {
  const auto extent_of = [](const GemmParams& part) {
    return Extent{part.rows, part.groups, part.columns - part.first_column};
  };
  return grid_blocks(tactic, extent_of(call), call.shared != nullptr ? extent_of(*call.shared) : Extent{},
                     planned.expected_rows);
}

}  // namespace moiety
