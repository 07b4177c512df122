#include "tools/covering_blackwell.h"

#include <map>
#include <span>

#include "src/support/error.h"
#include "tools/covering_tactics.h"

namespace moiety::tools {
namespace {

template <class Problem>
using Named = std::vector<std::pair<std::string, Problem>>;

// Each problem, on the least used of Blackwell's tactics that take it. Then, for `every_tactic`, each one
// that is left, on a problem that it takes.
template <class Problem>
void cover(std::vector<Job>& jobs, const DeviceProfile& device, const Named<Problem>& problems,
           bool every_tactic) {
  constexpr const char* kPrefix = std::is_same_v<Problem, WgradProblem> ? "wgrad, " : "";
  std::map<std::string, int> uses;
  const auto uses_of = [&](const auto& tactic) { return uses[tactic.report.name]; };
  const auto add = [&](const auto& named, bool only_if_unused) {
    auto tactics = tactics_of(named.second, device, Age::blackwell);
    std::erase_if(tactics, [&](const auto& tactic) {
      return tactic.refused() || (only_if_unused && uses_of(tactic) > 0);
    });
    if (tactics.empty()) return;
    const auto& tactic = *std::ranges::min_element(tactics, {}, uses_of);
    ++uses[tactic.report.name];
    jobs.push_back(job_of(concat(kPrefix, tactic.report.name, ", ", named.first), tactic, device));
  };
  for (const auto& named : problems) add(named, false);
  for (size_t before = 0; every_tactic && std::exchange(before, jobs.size()) != jobs.size();) {
    for (const auto& named : problems) add(named, true);
  }
}

// Each format with the next variant. An up GEMM of FP8 requantizes, if some tactic can.
Named<GemmProblem> problems_of(std::span<const Format> formats, const DeviceProfile& device) {
  constexpr auto kRowMajorVariants = std::to_array<size_t>({0, 1, 6, 3});
  Named<GemmProblem> problems;
  for (const Format& format : formats) {
    const Variant& variant = kVariants[kRowMajorVariants[problems.size() % kRowMajorVariants.size()]];
    GemmSpec spec = format.in(variant.spec);
    spec.requantizes = spec.form.is_fp8() && spec.gather;
    if (std::ranges::all_of(tactics_of(sized(spec), device, Age::blackwell), &GemmTactic::refused))
      spec.requantizes = false;
    problems.emplace_back(concat(format.name, ", ", variant.name), sized(spec));
  }
  return problems;
}

// So many in 16 bits, and in MXFP8.
Named<WgradProblem> wgrad_problems(size_t count) {
  Named<WgradProblem> problems;
  constexpr std::array kNames = {"gathered x", "added to float32", "gathered dy"};
  for (size_t index = 0; index < count; ++index)
    problems.emplace_back(kNames[index], sized(wgrad_specs(bf16)[index]));
  for (size_t index = 0; index < std::min(count, kBlockScaledWgrads.size()); ++index)
    problems.emplace_back(index == 0 ? "mxfp8" : "mxfp8, added to float32", sized(kBlockScaledWgrads[index]));
  return problems;
}

}  // namespace

void add_blackwell(std::vector<Job>& jobs, const DeviceProfile& device) {
  Named<GemmProblem> half;
  for (const auto& [name, spec] : kVariants) half.emplace_back(name, sized(spec));
  for (const auto& [name, spec] : training_variants(bf16)) half.emplace_back(name, sized(spec));
  half.emplace_back("joined", joined(kVariants[0].spec));
  half.emplace_back("batched", sized(up_from_counts()));
  cover(jobs, device, half, true);
  cover(jobs, device, problems_of(packed_formats(device), device), true);
  cover(jobs, device, problems_of(kFp8Formats, device), true);
  cover(jobs, device, problems_of(kBlockScaledFormats, device), true);
  cover(jobs, device, wgrad_problems(wgrad_specs(bf16).size()), true);
  jobs.push_back(
      {"wgrad, segments in bands", device.target(), cuda::wgrad_segments_source(kBlockScaledWgrads[0])});

  // Gathered NVFP4 leaves both roles of scaled_mma's widest tile the fewest registers to spare.
  const GemmProblem tightest = joined(kBlockScaledFormats[3].in(kVariants[0].spec));
  for (const GemmTactic& tactic : tactics_of(tightest, device, Age::blackwell)) {
    if (!tactic.refused() && tactic.report.family == "scaled_mma" && tactic.registers > 0)
      jobs.push_back(job_of(tactic.report.name + ", joined, nvfp4 by nvfp4", tactic, device));
  }
}

void add_sibling(std::vector<Job>& jobs, const DeviceProfile& device) {
  std::vector<Format> formats = {{"bf16", bf16}, packed_formats(device)[1], kFp8Formats[0]};
  formats.insert(formats.end(), kBlockScaledFormats.begin(), kBlockScaledFormats.end() - 1);
  cover(jobs, device, problems_of(formats, device), false);
  cover(jobs, device, wgrad_problems(1), false);
}

}  // namespace moiety::tools
