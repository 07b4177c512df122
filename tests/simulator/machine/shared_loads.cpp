#include "tests/simulator/machine/shared_loads.h"

#include <span>

namespace moiety::simulator {

// From the last instruction to the first, it keeps the registers whose values a later one has waited for.
Vectors SharedLoads::take_unused(u32 kernel_registers) {
  Vectors unused;
  std::vector<bool> is_used(kernel_registers);
  for (size_t index = history_.size(); index-- > 0;) {
    const auto& [instruction, end, in_all_lanes] = history_[index];
    const std::span named(instruction->registers), results = named.first(instruction->results);
    const bool stays = results.empty() || instruction->kind == Instruction::Kind::asynchronous;
    if (!stays && std::ranges::none_of(results, [&](u32 result) { return is_used[result]; })) {
      const u32 first = index == 0 ? 0 : history_[index - 1].addresses;
      unused.insert(unused.end(), addresses_.begin() + first, addresses_.begin() + end);
      continue;
    }
    // wgmma also reads its results.
    for (const u32 result : results) is_used[result] = stays || (is_used[result] && !in_all_lanes);
    for (const u32 source : named.subspan(results.size())) is_used[source] = true;
    if (instruction->guard && !instruction->guard->is_constant) is_used[instruction->guard->index] = true;
  }
  clear();
  return unused;
}

}  // namespace moiety::simulator
