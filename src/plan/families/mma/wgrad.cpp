// The mma wgrad: its one tactic, and its source.
#include "kernels/gemm/mma/wgrad_plan.h"
#include "src/plan/families/mma/family.h"
#include "src/plan/refusals.h"

namespace moiety::mma {
namespace {

template <class Shape>
class WgradKernel final : public FamilyKernel<wgrad::Arguments> {
 public:
  WgradKernel(const WgradSpec& spec, const Shape& shape) : spec_(spec), shape_(shape) {}

  KernelSource source() const override {
    const auto& [stages] = shape_;
    const auto configured = [&](const char* declaration) {
      return configuration("kernels/gemm/mma/wgrad_plan.h", constant(spec_) + constant(declaration, stages));
    };
    if (spec_.in_bands)
      return {"kernels/gemm/mma/wgrad_bands.cu", "moiety_wgrad_mma_bands",
              configured("wgrad::MmaBandsTactic kTactic")};
    return {"kernels/gemm/mma/wgrad.cu", "moiety_wgrad_mma", configured("wgrad::MmaTactic kTactic")};
  }

 private:
  WgradSpec spec_;
  Shape shape_;
};

std::string why_not(const WgradSpec& spec, const DeviceProfile& device) {
  if (spec.in_bands) return device.has_fp8() ? "" : concat("needs FP8, which ", device.name, " lacks");
  if (std::string reason = why_not_unscaled(spec); !reason.empty()) return reason;
  if (std::string reason = why_not_input(spec.input, device); !reason.empty()) return reason;
  return why_not_tensor_cores(spec);
}

template <class Shape>
WgradTactic fit(const WgradSpec& spec, const DeviceProfile& device) {
  constexpr int kMostStages = 4;
  const int stages = std::min(device.shared_limit(Shape::kBlocksPerSm) / Shape::kStageBytes, kMostStages);
  const Shape shape{.stages = device.has_async_copy() ? stages : kFewestStages};
  WgradTactic tactic = tiled_as(shape, "mma");
  tactic.kernel = std::make_shared<WgradKernel<Shape>>(spec, shape);
  tactic.report.refused = why_not(spec, device);
  const int rate = spec.in_bands && device.has_fast_fp8_mma() ? 2 : 1;
  tactic.pace = {.macs_per_cycle = kEfficiency * device.mma_macs_per_cycle * rate,
                 .gap_cycles = kGapCycles,
                 .store_cycles = kStoreCycles,
                 .memory_stall = kMemoryStall};
  return tactic;
}

}  // namespace

std::vector<WgradTactic> wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device) {
  return {(problem.spec.in_bands ? fit<wgrad::MmaBandsTactic> : fit<wgrad::MmaTactic>)(problem.spec, device)};
}

}  // namespace moiety::mma
