// The small steps of training.
#include "kernels/quant/dequantize_plan.h"
#include "src/cuda/plain_step.h"
#include "src/cuda/steps.h"

namespace moiety::cuda {
namespace {

class ColumnSums final : public PlainStep<ColumnSumParams> {
 public:
  ColumnSums(const Device& device, const ColumnSumProblem& problem)
      : PlainStep(device, column_sums_source(problem.spec), launch_shape(problem, device.profile())),
        planned_(problem) {}

  void run(const ColumnSumParams& params, Stream stream) const override {
    const ColumnSumProblem problem{planned_.spec, params.rows, params.groups, params.columns,
                                   planned_.max_sms};
    for (const ColumnSumPass pass : {ColumnSumPass::pieces, ColumnSumPass::groups}) {
      const ColumnSumArguments arguments{params, pass};
      launch(launch_shape(problem, profile(), pass), &arguments, stream);
    }
  }

 private:
  ColumnSumProblem planned_;
};

class Dequantize final : public PlainStep<dequantize::Params> {
 public:
  Dequantize(const Device& device, const DequantizeStepProblem& problem)
      : PlainStep(device, dequantize_source(), launch_shape(problem, device.profile()),
                  {dequantize::kWindowBytes}),
        max_sms_(problem.max_sms) {}

  void run(const dequantize::Params& params, Stream stream) const override {
    LaunchShape shape =
        launch_shape(DequantizeStepProblem{params.experts, params.n, params.k, max_sms_}, profile());
    if (params.form.sorted) shape.shared_bytes = dequantize::kWindowBytes;
    launch(shape, &params, stream);
  }

 private:
  int max_sms_;
};

}  // namespace

std::unique_ptr<Step<ColumnSumParams>> make_column_sums(const Device& device,
                                                        const ColumnSumProblem& problem) {
  return std::make_unique<ColumnSums>(device, problem);
}

std::unique_ptr<Step<RowSumParams>> make_row_sums(const Device& device, const RowSumProblem& problem) {
  return make_sized<RowSumParams>(device, row_sums_source(problem.spec), problem,
                                  [](auto& call, const auto& p) { call.slots = p.slot_count(); });
}

std::unique_ptr<Step<RouteGradientParams>> make_route_gradient(const Device& device,
                                                               const RouteGradientProblem& problem) {
  return make_sized<RouteGradientParams>(device, route_gradient_source(), problem,
                                         [](auto& call, const auto& p) { call.tokens = p.tokens; });
}

std::unique_ptr<Step<squares::Params>> make_squares(const Device& device, const SquaresProblem& problem) {
  return make_sized<squares::Params>(device, squares_source(problem.spec), problem,
                                     [](auto& call, const auto& p) { call.rows = p.rows; });
}

std::unique_ptr<Step<squares::DgluParams>> make_dglu_squares(const Device& device,
                                                             const DgluSquaresProblem& problem) {
  return make_sized<squares::DgluParams>(device, dglu_squares_source(problem.gemm, problem.spec), problem,
                                         [](auto& call, const auto& p) { call.rows = p.gemm.rows; });
}

std::unique_ptr<Step<dequantize::Params>> make_dequantize(const Device& device,
                                                          const DequantizeStepProblem& problem) {
  return std::make_unique<Dequantize>(device, problem);
}

}  // namespace moiety::cuda
