// All that the rest of the library sees of CUDA. A CPU-only build implements it with refusals.
#pragma once

#include <functional>
#include <string>

#include "src/backend/profile_backend.h"
#include "src/tune/race.h"

namespace moiety::cuda {

// Loads the driver on first use. MOIETY_UNAVAILABLE says what to install; a bad index is MOIETY_BAD_VALUE.
const Backend& backend(int index);

void add_nvrtc_folder(const std::string& folder);
void add_bundle(const std::string& path);

// Makes a plan or a few on the back end that it is given. It is called again for each choice that they meet.
using PlanMaker = std::function<void(const ops::ProfileBackend&)>;
// Lists those whose kernels are wanted for a card.
using Planning = std::function<std::vector<PlanMaker>(const DeviceProfile&)>;

struct Warming {
  Planning plan;
  std::string bundle_path;
  // Called on the caller's thread. It may throw to cancel.
  std::function<void(i64 done, i64 total)> progress;
};

// Puts into a bundle every kernel that those plans might use: for a named card, or for one of this machine.
void warm(const DeviceProfile& profile, const Warming& warming);
void warm(int index, const Warming& warming);
// Compiles for this process those that the planner might choose.
void precompile(int index, const Planning& plan);

// As moiety_time_family and moiety_judge_family describe them.
std::string time_family(int index, std::string_view name, const tune::PlanLayer& plan);
void judge_family(int index, std::string_view name, bool passed, std::span<const tune::Speedup> speedups);

// Parts of moiety_doctor's report, each as JSON. What is missing is described, not thrown.
struct Diagnosis {
  bool built;
  std::string driver, gpus, nvrtc, cache, bundles;
};

Diagnosis diagnose();

}  // namespace moiety::cuda
