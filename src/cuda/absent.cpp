// The CUDA back end of a CPU-only build.
#include "src/cuda/backend.h"
#include "src/support/error.h"
#include "src/support/json.h"

namespace moiety::cuda {
namespace {

constexpr const char* kAbsent =
    "this Moiety was built for the CPU only; to use a GPU driver, rebuild it with -DMOIETY_CUDA=ON";

}  // namespace

const Backend& backend(int /*index*/) { fail(MOIETY_UNAVAILABLE, kAbsent); }

void add_nvrtc_folder(const std::string& /*folder*/) {}
void add_bundle(const std::string& /*path*/) { fail(MOIETY_UNAVAILABLE, kAbsent); }
void warm(const DeviceProfile& /*profile*/, const Warming& /*warming*/) { fail(MOIETY_UNAVAILABLE, kAbsent); }
void warm(int /*index*/, const Warming& /*warming*/) { fail(MOIETY_UNAVAILABLE, kAbsent); }
void precompile(int /*index*/, const Planning& /*plan*/) { fail(MOIETY_UNAVAILABLE, kAbsent); }

std::string time_family(int /*index*/, std::string_view /*name*/, const tune::PlanLayer& /*plan*/) {
  fail(MOIETY_UNAVAILABLE, kAbsent);
}
void judge_family(int /*index*/, std::string_view /*name*/, bool /*passed*/,
                  std::span<const tune::Speedup> /*speedups*/) {
  fail(MOIETY_UNAVAILABLE, kAbsent);
}

Diagnosis diagnose() {
  const std::string error = json::string(kAbsent);
  return {
      .built = false,
      .driver = json::object({{"version", "null"}, {"error", error}}),
      .gpus = "[]",
      .nvrtc = json::object({{"path", "null"}, {"version", "null"}, {"error", error}, {"looked", "[]"}}),
      .cache = json::object({{"folder", "null"}, {"entries", "0"}, {"bytes", "0"}, {"writable", "false"}}),
      .bundles = "[]"};
}

}  // namespace moiety::cuda
