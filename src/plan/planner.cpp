#include "src/plan/planner.h"

#include <algorithm>
#include <utility>

#include "src/plan/cost.h"
#include "src/plan/named.h"

namespace moiety {
namespace {

const Tactic& fastest(const std::vector<Tactic>& tactics) {
  return *std::ranges::min_element(tactics, {}, [](const Tactic& tactic) {
    return std::pair(tactic.refused(), tactic.report.estimated_seconds);
  });
}

}  // namespace

bool has_tensor_cores_for(const GemmProblem& problem, const DeviceProfile& device, std::string_view name) {
  return std::ranges::any_of(list_tactics(problem, device), [&](const Tactic& tactic) {
    return !tactic.refused() && !std::holds_alternative<simt::Tactic>(tactic.kernel) &&
           (name.empty() || tactic.report.name == name);
  });
}

GemmChoice choose_tactic(const GemmProblem& problem, const DeviceProfile& device, std::string_view name) {
  const std::vector<Tactic> tactics = list_tactics(problem, device);
  const Tactic& tactic = named_tactic(tactics, name.empty() ? fastest(tactics).report.name : name);
  // With one wave there is nothing to share out. The simt family, and clusters that split K, always take
  // turns.
  const bool draws = !std::holds_alternative<simt::Tactic>(tactic.kernel) && tactic.k_parts == 1;
  const bool wants_counter = draws && estimate(problem, tactic, device).waves > 1;
  GemmChoice choice{tactic, wants_counter, {}};
  for (const Tactic& alternative : tactics) choice.alternatives.push_back(alternative.report);
  return choice;
}

}  // namespace moiety
