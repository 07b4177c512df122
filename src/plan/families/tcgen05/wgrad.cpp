// The tcgen05 wgrad: its tactics and source.
#include "kernels/gemm/tcgen05/wgrad_plan.h"
#include "src/plan/families/tcgen05/family.h"
#include "src/plan/refusals.h"
#include "src/plan/tma_operands.h"
#include "src/plan/tma_wgrad.h"

namespace moiety::tcgen05 {
namespace {

template <class Shape>
class WgradKernel final : public FamilyKernel<wgrad::Arguments> {
 public:
  WgradKernel(const WgradSpec& spec, const Shape& shape) : spec_(spec), shape_(shape) {}

  KernelSource source() const override {
    const auto& [stages, cluster, slices] = shape_;
    return {"kernels/gemm/tcgen05/wgrad.cu", "moiety_wgrad_tcgen05",
            configuration("kernels/gemm/tcgen05/wgrad_plan.h",
                          constant(spec_) + constant("wgrad::Tcgen05Tactic<kSpec.is_block_scaled()> kTactic",
                                                     stages, cluster, slices))};
  }

  void launch(const wgrad::Arguments& params, const Launcher& launcher) const override {
    wgrad::Arguments args = params;
    tma::encode_b(args, spec_, Shape::kDepth, Shape::kDepth, launcher);
    if (shape_.slices > 0) tma::encode_out(args, spec_, launcher);
    launcher.launch(&args);
  }

 private:
  WgradSpec spec_;
  Shape shape_;
};

template <class Shape>
WgradTactic fit(int cluster, const WgradProblem& problem, const DeviceProfile& device) {
  constexpr int kFewestStages = 3;
  Shape shape{.stages = Shape::kMostStages, .cluster = cluster, .slices = tma::can_store(problem) ? 2 : 0};
  while (shape.stages > kFewestStages && shape.shared_bytes() > device.shared_limit(1)) --shape.stages;
  WgradTactic tactic = tiled_as(shape, "tcgen05", cluster);
  tactic.kernel = std::make_shared<WgradKernel<Shape>>(problem.spec, shape);
  tactic.report.refused =
      problem.spec.in_bands ? why_not_unscaled(problem.spec) : tma::why_not(problem, Shape::kTileM);
  // A tile is stored under the next one's products.
  tactic.pace = {.macs_per_cycle = macs_per_cycle(device) * 2 / bytes_of(problem.spec.input),
                 .gap_cycles = 0,
                 .store_cycles = 0,
                 .memory_stall = tma::memory_stall(shape.stages)};
  return tactic;
}

}  // namespace

// A pair reads a third less through L2 and from shared memory, and has room for more stages.
std::vector<WgradTactic> wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device) {
  const auto fit_one =
      problem.spec.is_block_scaled() ? fit<wgrad::Tcgen05Tactic<true>> : fit<wgrad::Tcgen05Tactic<false>>;
  return {fit_one(1, problem, device), fit_one(2, problem, device)};
}

}  // namespace moiety::tcgen05
