#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "src/support/error.h"
#include "src/support/join.h"

namespace moiety {

// The tactic that a caller asked for. One that is unknown or refused is MOIETY_BAD_VALUE.
template <class Listed>
const Listed& named_tactic(const std::vector<Listed>& tactics, std::string_view name) {
  const auto name_of = [](const Listed& tactic) { return tactic.report.name; };
  const auto found = std::ranges::find(tactics, name, name_of);
  if (found == tactics.end())
    fail(MOIETY_BAD_VALUE, "unknown tactic '", name, "'; expected one of ", join(tactics, name_of));
  if (!found->report.refused.empty())
    fail(MOIETY_BAD_VALUE, "tactic '", name, "' cannot run this problem: it ", found->report.refused);
  return *found;
}

}  // namespace moiety
