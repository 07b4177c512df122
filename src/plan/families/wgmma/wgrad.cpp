// The wgmma wgrad: its tactics, source and tensor maps.
#include "kernels/gemm/wgmma/wgrad_plan.h"
#include "src/plan/families/wgmma/family.h"
#include "src/plan/refusals.h"
#include "src/plan/tma_operands.h"
#include "src/plan/tma_wgrad.h"

namespace moiety::wgmma {
namespace {

using Shape = wgrad::WgmmaTactic;

class WgradKernel final : public FamilyKernel<wgrad::Arguments> {
 public:
  WgradKernel(const WgradSpec& spec, const Shape& shape) : spec_(spec), shape_(shape) {}

  KernelSource source() const override {
    const auto& [stages, cluster, slices, in_bands] = shape_;
    return {in_bands ? "kernels/gemm/wgmma/wgrad_bands.cu" : "kernels/gemm/wgmma/wgrad.cu",
            in_bands ? "moiety_wgrad_wgmma_bands" : "moiety_wgrad_wgmma",
            configuration(
                "kernels/gemm/wgmma/wgrad_plan.h",
                constant(spec_) + constant("wgrad::WgmmaTactic kTactic", stages, cluster, slices, in_bands))};
  }

  void launch(const wgrad::Arguments& params, const Launcher& launcher) const override {
    wgrad::Arguments args = params;
    spec_.in_bands ? tma::encode_bands(args, launcher)
                   : tma::encode_b(args, spec_, Shape::kDepth, 0, launcher);
    if (shape_.slices > 0) tma::encode_out(args, spec_, launcher);
    launcher.launch(&args);
  }

 private:
  WgradSpec spec_;
  Shape shape_;
};

WgradTactic fit(int cluster, const WgradProblem& problem, const DeviceProfile& device) {
  const Shape shape{.stages = 4,
                    .cluster = cluster,
                    .slices = tma::can_store(problem) ? 2 : 0,
                    .in_bands = problem.spec.in_bands};
  WgradTactic tactic = tiled_as(shape, "wgmma", cluster);
  tactic.kernel = std::make_shared<WgradKernel>(problem.spec, shape);
  tactic.report.refused =
      problem.spec.is_block_scaled() ? why_not_unscaled(problem.spec) : tma::why_not(problem, Shape::kTileM);
  tactic.pace = {.macs_per_cycle = macs_per_cycle(device),
                 .gap_cycles = kGapCycles * Shape::kConsumers,
                 .store_cycles = kStoreCycles * Shape::kConsumers,
                 .memory_stall = tma::memory_stall(shape.stages)};
  if (shape.in_bands) {
    tactic.depth = kBandRows;
    tactic.pace.macs_per_cycle *= 2;
    tactic.pace.gap_cycles += kPromotionCycles / Shape::kConsumers;
  }
  // Its warpgroups trade registers, and wait for ever unless they start with these.
  tactic.registers = Shape::kEvenRegisters;
  return tactic;
}

}  // namespace

// A pair reads a third less through L2. It gains about a tenth, unless its second block often has nothing.
std::vector<WgradTactic> wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device) {
  return {fit(1, problem, device), fit(2, problem, device)};
}

}  // namespace moiety::wgmma
