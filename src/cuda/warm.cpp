// Kernels compiled ahead of time, into a bundle.
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "kernels/common/steps/moe_launch.h"
#include "src/cuda/backend.h"
#include "src/cuda/device.h"
#include "src/cuda/embedded.h"
#include "src/cuda/proving.h"
#include "src/plan/families/small_batch.h"
#include "src/plan/logits.h"
#include "src/plan/planner.h"
#include "src/support/folder_lock.h"

namespace moiety::cuda {
namespace {

using Wanted = std::map<std::string, KernelSource>;  // by kernel_key

// Notes every kernel that a step might use. That is more than the planner's choice, since a tuning file, or a
// card whose clocks differ from its profile's, may choose otherwise.
class Collector final : public ops::ProfileBackend {
 public:
  Collector(const DeviceProfile& profile, Wanted& wanted, bool may_requantize)
      : ProfileBackend(profile), wanted_(wanted), may_requantize_(may_requantize) {
    // For separate weights, which need the same kernels otherwise.
    want(upload_source(kFewUploadWords));
    want(upload_source(kMostUploadWords));
  }

  std::unique_ptr<GemmStep> gemm(const GemmProblem& problem, std::string_view name) const override {
    if (problem.spec.codes != DType::none) {  // for weights that are quantized or dequantized on the card
      want(convert_source());
      want(transfer_source());
      want(dequantize_source());
    }
    GemmProblem variant = problem;
    for (const bool batch_invariant : {false, true}) {
      variant.batch_invariant = batch_invariant;
      for (const GemmTactic& tactic : list_tactics(variant, profile())) {
        if (!tactic.refused()) want(tactic.kernel->source());
      }
    }
    return ProfileBackend::gemm(problem, name);
  }
  // As if a tactic were named that cannot quantize its output, which then takes a pass of its own.
  bool has_tensor_cores_for(const GemmProblem& problem, std::string_view name) const override {
    return (may_requantize_ || !problem.spec.requantizes) &&
           ProfileBackend::has_tensor_cores_for(problem, name);
  }
  std::unique_ptr<Step<RouteParams>> route(const RouteProblem& problem) const override {
    want(route_source(problem.experts));
    return ProfileBackend::route(problem);
  }
  // Declining it makes the plan go on to ask for the sorted layer's kernels too.
  Verdict judge(const SmallBatchProblem& problem) const override {
    if (ProfileBackend::judge(problem).refused.empty()) want(small_batch_source(problem));
    SmallBatchProblem invariant = problem;
    invariant.gemm.batch_invariant = true;
    if (ProfileBackend::judge(invariant).refused.empty()) want(small_batch_source(invariant));
    return {};
  }
  Verdict judge(const SlotLoraProblem& problem) const override {
    want(slot_lora_source(problem));
    return {};
  }
  std::unique_ptr<Step<LoraStepParams>> lora(const LoraProblem& problem) const override {
    want(lora_source(problem));
    return ProfileBackend::lora(problem);
  }
  Verdict judge(const LogitsProblem& problem) const override {
    LogitsProblem variant = problem;
    for (const bool batch_invariant : {false, true}) {
      variant.gemm.batch_invariant = batch_invariant;
      if (ProfileBackend::judge(variant).refused.empty()) want(logits_source(variant));
    }
    return {};
  }
  std::unique_ptr<Step<SortParams>> sort(const SortProblem& problem) const override {
    want(sort_source(problem));
    if (problem.routes()) want(route_source(problem.router_experts));  // for a caller who routes first
    return ProfileBackend::sort(problem);
  }
  std::unique_ptr<Step<reorder::Params>> reorder(const ReorderProblem& problem) const override {
    want(reorder_source());
    return ProfileBackend::reorder(problem);
  }
  std::unique_ptr<Step<SpreadParams>> spread(const SpreadProblem& problem) const override {
    want(spread_source(problem.spec));
    return ProfileBackend::spread(problem);
  }
  std::unique_ptr<Step<recode::Params>> recode(const RecodeProblem& problem) const override {
    want(recode_source(problem.spec));
    return ProfileBackend::recode(problem);
  }
  std::unique_ptr<Step<CombineParams>> combine(const CombineProblem& problem) const override {
    want(combine_source(problem.spec));
    return ProfileBackend::combine(problem);
  }

 private:
  void want(const KernelSource& source) const {
    wanted_.emplace(kernel_key(source, profile().target()), source);
  }

  Wanted& wanted_;
  bool may_requantize_;
};

std::vector<BundleEntry> compile_all(const Wanted& wanted, const Target& target, int driver_major,
                                     const Warming& warming) {
  Compiler compiler(driver_major, default_cache_folder());
  const std::string version = compiler.nvrtc_for(target).version();
  std::vector<std::packaged_task<BundleEntry()>> tasks;
  std::vector<std::future<BundleEntry>> results;
  for (const auto& item : wanted) {
    tasks.emplace_back([&] {
      return BundleEntry{embedded_digest(), item.first, version, compiler.image_of(item.second, target)};
    });
    results.push_back(tasks.back().get_future());
  }

  std::atomic<size_t> next = 0;
  std::vector<std::jthread> workers(std::clamp<size_t>(std::thread::hardware_concurrency(), 1, tasks.size()));
  warming.progress(0, std::ssize(tasks));
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      for (size_t index = next++; index < tasks.size(); index = next++) tasks[index]();
    });
  }
  std::vector<BundleEntry> entries;
  try {
    for (std::future<BundleEntry>& result : results) {
      entries.push_back(result.get());
      warming.progress(std::ssize(entries), std::ssize(tasks));
    }
  } catch (...) {
    next = tasks.size();  // each worker finishes the kernel that it is at, and takes no other
    throw;
  }
  return entries;
}

// A bundle must serve whether or not the self-test has enabled the card's unproven families.
std::vector<DeviceProfile> before_and_after_selftest(const DeviceProfile& card, int driver_major) {
  DeviceProfile before = with_records(card, driver_major);
  before.standings.clear();
  if (unproven_families(before).empty()) return {before};
  return {before, with_families(before, "all")};
}

void warm(const DeviceProfile& profile, int driver_major, const Warming& warming) {
  Wanted wanted;
  for (const DeviceProfile& variant : before_and_after_selftest(profile, driver_major)) {
    for (const bool may_requantize : {true, false}) warming.plan(Collector(variant, wanted, may_requantize));
  }
  entries_so_far(warming.bundle_path);  // a file of another kind is refused before the work, not after
  std::vector<BundleEntry> entries = compile_all(wanted, profile.target(), driver_major, warming);
  const FolderLock lock(warming.bundle_path);  // another process may be adding to the same bundle
  for (BundleEntry& earlier : entries_so_far(warming.bundle_path)) {
    if (!wanted.contains(earlier.kernel)) entries.push_back(std::move(earlier));
  }
  std::ranges::sort(entries, {}, &BundleEntry::kernel);
  write_bundle(warming.bundle_path, entries);
}

}  // namespace

void warm(const DeviceProfile& profile, const Warming& warming) { warm(profile, kNewestKnownMajor, warming); }

void warm(int index, const Warming& warming) { warm(read_profile(index), driver_version() / 1000, warming); }

}  // namespace moiety::cuda
