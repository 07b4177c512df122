#include "src/plan/fp8.h"

#include "src/plan/cost.h"
#include "src/plan/planner.h"
#include "src/plan/wgrad.h"

namespace moiety {
namespace {

template <class Problem>
bool is_faster(const Problem& plain, const Problem& fp8, double pass_bytes, const DeviceProfile& device) {
  constexpr int kPasses = 2;
  constexpr double kWorthRounding = 1.05;  // a smaller gain is also within the model's error
  const auto seconds = [&](const Problem& problem) {
    return fastest(list_tactics(problem, device)).report.estimated_seconds;
  };
  return seconds(plain) >
         kWorthRounding * (seconds(fp8) + kPasses * estimate_pass(pass_bytes / kPasses, device));
}

// For 4-bit weights that are decoded to FP8, by the warps that also multiply. The constants were measured on
// an H100, and none depends on a problem's shape.
bool is_faster_zipped(const GemmProblem& plain, double pass_bytes, const DeviceProfile& device) {
  constexpr i64 kFewestRows = 48;  // in a group; below, reading and decoding the weights take all the time
  constexpr double kSavedShare = 0.22;    // of the time of the 16-bit products
  constexpr i32 kDepthWithoutGain = 128;  // a shallow tile waits for its epilogue either way
  constexpr double kLostWaves = 0.25;     // that the GEMM would have run beside the one before it
  if (plain.likely_rows() < kFewestRows * plain.groups) return false;

  const std::vector<GemmTactic> tactics = list_tactics(plain, device);
  const GemmTactic& tactic = fastest(tactics);
  const auto seconds = [&](double macs) { return estimate_products(macs, tactic.pace, device); };
  const double saved = seconds(kSavedShare * plain.likely_rows() * plain.n * (plain.k - kDepthWithoutGain));
  // Rows that are gathered are quantized in the launch of their sort.
  if (plain.spec.gather) return saved > estimate_pass(pass_bytes, device) - estimate_pass(0, device);
  const double wave = seconds(1.0 * device.sms * tactic.weight_rows * tactic.tile.max_rows * plain.k);
  return saved > estimate_pass(pass_bytes, device) + kLostWaves * wave;
}

}  // namespace

// A product this large is bound by the tensor cores on any card.
Fp8Recipe fp8_recipe_of(const DeviceProfile& device) {
  constexpr i32 kSide = 8192;
  const GemmProblem plain{{.input = DType::bf16, .output = DType::bf16}, kSide, 1, kSide, kSide};
  for (const Fp8Recipe recipe : {Fp8Recipe::micro, Fp8Recipe::squares}) {
    GemmProblem fp8 = plain;
    fp8.spec.input = fp8.spec.codes = DType::e4m3;
    fp8.spec.form = form_of(recipe);
    fp8.spec.x_scales = recipe == Fp8Recipe::micro ? ScaleSpan::micro : ScaleSpan::block;
    if (gains(plain, fp8, 0, device, {})) return recipe;
  }
  return Fp8Recipe::none;
}

bool gains(const GemmProblem& plain, const GemmProblem& fp8, double pass_bytes, const DeviceProfile& device,
           std::string_view name) {
  if (!has_tensor_cores_for(fp8, device, name)) return false;
  if (!name.empty()) return true;
  return fp8.spec.x_zipped ? is_faster_zipped(plain, pass_bytes, device)
                           : is_faster(plain, fp8, pass_bytes, device);
}

bool gains(const WgradProblem& plain, const WgradProblem& fp8, double pass_bytes, const DeviceProfile& device,
           std::string_view name) {
  return has_tactic_for(fp8, device, name) && (!name.empty() || is_faster(plain, fp8, pass_bytes, device));
}

}  // namespace moiety
