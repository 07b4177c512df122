// A GPU that is not there: its steps make the choices that a real one would and report them, but cannot run.
#pragma once

#include <utility>

#include "src/backend/backend.h"
#include "src/plan/device.h"

namespace moiety::ops {

class ProfileBackend : public Backend {
 public:
  explicit ProfileBackend(DeviceProfile profile) : profile_(std::move(profile)) {}

  const DeviceProfile& profile() const { return profile_; }
  [[noreturn]] void refuse_to_run() const;

  std::string name() const override { return profile_.name; }
  const DeviceProfile* card() const override { return &profile_; }
  std::unique_ptr<GemmStep> gemm(const GemmProblem& problem, std::string_view tactic) const override;
  std::unique_ptr<WgradStep> wgrad(const WgradProblem& problem, std::string_view tactic) const override;
  std::unique_ptr<Step<LoraStepParams>> lora(const LoraProblem& problem) const override;
  std::unique_ptr<Step<RouteParams>> route(const RouteProblem& problem) const override;
  std::unique_ptr<Step<SortParams>> sort(const SortProblem& problem) const override;
  std::unique_ptr<Step<reorder::Params>> reorder(const ReorderProblem& problem) const override;
  std::unique_ptr<Step<SpreadParams>> spread(const SpreadProblem& problem) const override;
  std::unique_ptr<Step<CombineParams>> combine(const CombineProblem& problem) const override;
  std::unique_ptr<Step<ColumnSumParams>> column_sums(const ColumnSumProblem& problem) const override;
  std::unique_ptr<Step<RowSumParams>> row_sums(const RowSumProblem& problem) const override;
  std::unique_ptr<Step<RouteGradientParams>> route_gradient(
      const RouteGradientProblem& problem) const override;
  std::unique_ptr<Step<dequantize::Params>> dequantize(const DequantizeStepProblem& problem) const override;
  std::unique_ptr<Step<UploadParams>> upload(size_t typical_bytes) const override;
  Verdict judge(const SmallBatchProblem& problem) const override;
  std::unique_ptr<Step<SmallBatchParams>> small_batch(const SmallBatchProblem& problem) const override;
  Verdict judge(const SlotLoraProblem& problem) const override;
  std::unique_ptr<Step<SlotLoraParams>> slot_lora(const SlotLoraProblem& problem) const override;
  Verdict judge(const LogitsProblem& problem) const override;
  std::unique_ptr<GemmStep> logits(const LogitsProblem& problem) const override;
  bool takes_block_scaled(const WgradProblem& problem, std::string_view tactic) const override;
  bool has_tensor_cores_for(const GemmProblem& problem, std::string_view tactic) const override;
  std::unique_ptr<Step<recode::Params>> recode(const RecodeProblem& problem) const override;
  std::unique_ptr<Step<FilledRowsParams>> filled_rows(const FilledRowsProblem& problem) const override;
  Fp8Recipe fp8_recipe() const override;
  bool gains(const GemmProblem& plain, const GemmProblem& fp8, double pass_bytes,
             std::string_view tactic) const override;
  bool gains(const WgradProblem& plain, const WgradProblem& fp8, double pass_bytes,
             std::string_view tactic) const override;
  std::unique_ptr<Step<squares::Params>> squares(const SquaresProblem& problem) const override;
  std::unique_ptr<Step<squares::DgluParams>> dglu_squares(const DgluSquaresProblem& problem) const override;
  const FormatBackend& formats() const override { refuse_to_run(); }
  std::unique_ptr<Step<plain_rows::Params>> plain_rows(const plain_rows::Spec& spec,
                                                       int max_sms) const override;
  std::vector<i64> read(const IndexVector& indices, i32 count, Stream stream) const override;

 private:
  DeviceProfile profile_;
};

}  // namespace moiety::ops
