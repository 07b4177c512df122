// What the parts of the covering set share: a card's tactics for a spec, and the job that each makes.
#pragma once

#include <algorithm>
#include <utility>

#include "src/plan/planner.h"
#include "src/plan/profiles.h"
#include "src/plan/wgrad.h"
#include "tools/covering_set.h"
#include "tools/covering_specs.h"

namespace moiety::tools {

template <class Tactic>
Job job_of(std::string name, const Tactic& tactic, const DeviceProfile& device) {
  return {std::move(name), device.target(), tactic.kernel->source(), tactic.registers};
}

inline bool has_wgmma(const DeviceProfile& device) { return device.architecture == 90; }

inline GemmProblem sized(const GemmSpec& spec) {
  return {.spec = spec, .rows = 4096, .groups = 8, .n = 2048, .k = 1024};
}
inline WgradProblem sized(const WgradSpec& spec) {
  return {.spec = spec, .rows = 4096, .groups = 8, .n = 2048, .k = 1024};
}
inline GemmProblem joined(const GemmSpec& spec) { return sized(spec).joined_by(sized(spec)); }

// The older families meet their variants over many targets. Blackwell's have one each, and are covered apart.
enum class Age : u8 { older, blackwell };

template <class Problem>
auto tactics_of(const Problem& problem, const DeviceProfile& device, Age age = Age::older) {
  auto tactics = list_tactics(problem, device);
  std::erase_if(tactics, [&](const auto& tactic) {
    const Family& family = *std::ranges::find(families(), tactic.report.family, &Family::name);
    return family.why_absent(named_profile("H100")).empty() != (age == Age::older);
  });
  return tactics;
}

inline std::vector<GemmTactic> tactics_of(const GemmSpec& spec, const DeviceProfile& device) {
  return tactics_of(sized(spec), device);
}

// As this card keeps them.
inline auto packed_formats(const DeviceProfile& device) {
  auto formats = kPackedFormats;
  if (device.tensor_cores() == TensorCores::fp4)
    for (Format& format : formats) format.form = in_order(format.form);
  return formats;
}

}  // namespace moiety::tools
