// Enumerate, filter, rank. Pure: the same problem and profile give the same choice, with no GPU present.
#pragma once

#include <string_view>
#include <vector>

#include "src/plan/tactic.h"

namespace moiety {

struct GemmChoice {
  Tactic tactic;
  bool wants_tile_counter;
  std::vector<TacticReport> alternatives;
};

// An empty `name` takes the tactic that the cost model expects to be fastest.
GemmChoice choose_tactic(const GemmProblem& problem, const DeviceProfile& device, std::string_view name);

// Whether a tactic of a tensor-core family can run it: the one that is named, or any.
bool has_tensor_cores_for(const GemmProblem& problem, const DeviceProfile& device, std::string_view name);

}  // namespace moiety
