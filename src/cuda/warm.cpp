// Kernels compiled ahead of time: into a bundle, or into this process's memory.
#include <atomic>
#include <deque>
#include <future>
#include <thread>

#include "src/cuda/collector.h"
#include "src/cuda/device.h"
#include "src/cuda/embedded.h"
#include "src/cuda/proving.h"
#include "src/plan/standing.h"
#include "src/support/folder_lock.h"

namespace moiety::cuda {
namespace {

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
  for (const DeviceProfile& variant : before_and_after_selftest(profile, driver_major))
    collect(wanted, variant, warming.plan, Tactics::all);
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

void precompile(int index, const Planning& plan) {
  const Device& device = device_at(index);
  Wanted wanted;
  collect(wanted, device.profile(), plan, Tactics::of_chosen_families);
  std::deque<Kernel> running;
  for (const auto& [key, source] : wanted) {
    running.emplace_back(device, source);
    if (running.size() <= std::thread::hardware_concurrency()) continue;
    running.front().wait_until_compiled();
    running.pop_front();
  }
  for (const Kernel& kernel : running) kernel.wait_until_compiled();
}

}  // namespace moiety::cuda
