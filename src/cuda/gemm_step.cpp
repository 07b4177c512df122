#include "src/backend/reports.h"
#include "src/cuda/embedded.h"
#include "src/cuda/steps.h"
#include "src/cuda/tensor_maps.h"
#include "src/tune/gpu_bench.h"
#include "src/tune/tuner.h"

namespace moiety::cuda {
namespace {

class Gemm final : public GemmStep {
 public:
  Gemm(const Device& device, const GemmProblem& problem, std::string_view tactic, bool tuned)
      : device_(device),
        problem_(problem),
        tuned_(tuned),
        choice_(choose_tactic(problem, device.profile(), tactic)),
        kernel_(device, gemm_source(problem.spec, choice_.tactic), {choice_.tactic.report.shared_bytes}) {}

  void load() override { kernel_.load(); }
  bool wants_tile_counter() const override { return choice_.wants_tile_counter; }
  i32 row_sum_parts() const override { return choice_.tactic.row_sum_parts; }

  StepReport report() const override {
    StepReport report = report_of(choice_, problem_);
    report.tuned = tuned_;
    return report;
  }

  void run(const GemmParams& params, Stream stream) const override {
    if (params.rows == 0 || params.columns == 0) return;
    const Tactic& tactic = choice_.tactic;
    const LaunchShape shape{grid_blocks(tactic, params.rows, params.groups, params.columns), tactic.threads,
                            tactic.report.shared_bytes, tactic.cluster};
    const Device::Scope scope(device_);
    if (const auto* kernel = std::get_if<wgmma::Tactic>(&tactic.kernel)) {
      const wgmma::Arguments arguments = wgmma_arguments(problem_.spec, *kernel, params, device_.profile());
      kernel_.launch(shape, &arguments, stream);
    } else {
      kernel_.launch(shape, &params, stream);
    }
  }

 private:
  const Device& device_;
  GemmProblem problem_;
  bool tuned_;
  GemmChoice choice_;
  Kernel kernel_;
};

}  // namespace

std::unique_ptr<GemmStep> make_gemm(const Device& device, const GemmProblem& problem,
                                    std::string_view tactic) {
  if (!tactic.empty()) return std::make_unique<Gemm>(device, problem, tactic, false);
  const std::string winner = tune::tuner().tactic_for(
      problem, {device.profile(), embedded_digest(), [&] { return tune::make_gpu_bench(device); }});
  return std::make_unique<Gemm>(device, problem, winner, !winner.empty());
}

}  // namespace moiety::cuda
