#include "src/backend/profile_backend.h"

#include "src/backend/reports.h"
#include "src/plan/fp8.h"
#include "src/support/error.h"

namespace moiety::ops {
namespace {

template <class Params, class Base = Step<Params>>
class Described : public Base {
 public:
  Described(const ProfileBackend& backend, StepReport report)
      : backend_(backend), report_(std::move(report)) {}

  StepReport report() const override { return report_; }
  void run(const Params& /*params*/, Stream /*stream*/) const override { backend_.refuse_to_run(); }

 private:
  const ProfileBackend& backend_;
  StepReport report_;
};

class DescribedGemm final : public Described<GemmParams, GemmStep> {
 public:
  DescribedGemm(const ProfileBackend& backend, const GemmProblem& problem, const GemmChoice& choice)
      : Described(backend, report_of(choice, problem)),
        wants_tile_counter_(choice.wants_tile_counter),
        row_sum_parts_(choice.tactic.row_sum_parts) {}

  bool wants_tile_counter() const override { return wants_tile_counter_; }
  i32 row_sum_parts() const override { return row_sum_parts_; }

 private:
  bool wants_tile_counter_;
  i32 row_sum_parts_;
};

class DescribedWgrad final : public Described<WgradParams, WgradStep> {
 public:
  DescribedWgrad(const ProfileBackend& backend, const WgradPlan& plan)
      : Described(backend, report_of(plan)), scratch_bytes_(plan.scratch().bytes) {}

  size_t scratch_bytes() const override { return scratch_bytes_; }

 private:
  size_t scratch_bytes_;
};

}  // namespace

void ProfileBackend::refuse_to_run() const {
  fail(MOIETY_BAD_VALUE, "the plan is for the profile ", profile_.name,
       " and can only be explained; expected one for the CPU or for a GPU of this machine");
}

std::unique_ptr<GemmStep> ProfileBackend::gemm(const GemmProblem& problem, std::string_view tactic) const {
  return std::make_unique<DescribedGemm>(*this, problem, choose_tactic(problem, profile_, tactic));
}

std::unique_ptr<WgradStep> ProfileBackend::wgrad(const WgradProblem& problem, std::string_view tactic) const {
  return std::make_unique<DescribedWgrad>(*this, WgradPlan(problem, profile_, tactic));
}

std::unique_ptr<Step<LoraStepParams>> ProfileBackend::lora(const LoraProblem& problem) const {
  return std::make_unique<Described<LoraStepParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<RouteParams>> ProfileBackend::route(const RouteProblem& problem) const {
  return std::make_unique<Described<RouteParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<SortParams>> ProfileBackend::sort(const SortProblem& problem) const {
  return std::make_unique<Described<SortParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<reorder::Params>> ProfileBackend::reorder(const ReorderProblem& problem) const {
  return std::make_unique<Described<reorder::Params>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<SpreadParams>> ProfileBackend::spread(const SpreadProblem& problem) const {
  return std::make_unique<Described<SpreadParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<CombineParams>> ProfileBackend::combine(const CombineProblem& problem) const {
  return std::make_unique<Described<CombineParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<ColumnSumParams>> ProfileBackend::column_sums(const ColumnSumProblem& problem) const {
  return std::make_unique<Described<ColumnSumParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<RowSumParams>> ProfileBackend::row_sums(const RowSumProblem& problem) const {
  return std::make_unique<Described<RowSumParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<RouteGradientParams>> ProfileBackend::route_gradient(
    const RouteGradientProblem& problem) const {
  return std::make_unique<Described<RouteGradientParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<dequantize::Params>> ProfileBackend::dequantize(
    const DequantizeStepProblem& problem) const {
  return std::make_unique<Described<dequantize::Params>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<UploadParams>> ProfileBackend::upload(size_t /*typical_bytes*/) const {
  return std::make_unique<Described<UploadParams>>(*this, report_of(kUploadShape));
}

Verdict ProfileBackend::judge(const SmallBatchProblem& problem) const {
  return moiety::judge(problem, profile_);
}

std::unique_ptr<Step<SmallBatchParams>> ProfileBackend::small_batch(const SmallBatchProblem& problem) const {
  return std::make_unique<Described<SmallBatchParams>>(*this, report_of(problem, profile_));
}

Verdict ProfileBackend::judge(const SlotLoraProblem& problem) const {
  return moiety::judge(problem, profile_);
}

std::unique_ptr<Step<SlotLoraParams>> ProfileBackend::slot_lora(const SlotLoraProblem& problem) const {
  return std::make_unique<Described<SlotLoraParams>>(*this, report_of(launch_shape(problem, profile_)));
}

Verdict ProfileBackend::judge(const LogitsProblem& problem) const { return moiety::judge(problem, profile_); }

std::unique_ptr<GemmStep> ProfileBackend::logits(const LogitsProblem& problem) const {
  return std::make_unique<Described<GemmParams, GemmStep>>(*this, report_of(problem, profile_));
}

bool ProfileBackend::takes_block_scaled(const WgradProblem& problem, std::string_view tactic) const {
  return has_tactic_for(problem, profile_, tactic);
}

bool ProfileBackend::has_tensor_cores_for(const GemmProblem& problem, std::string_view tactic) const {
  return moiety::has_tensor_cores_for(problem, profile_, tactic);
}

std::unique_ptr<Step<recode::Params>> ProfileBackend::recode(const RecodeProblem& problem) const {
  return std::make_unique<Described<recode::Params>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<FilledRowsParams>> ProfileBackend::filled_rows(const FilledRowsProblem& problem) const {
  return std::make_unique<Described<FilledRowsParams>>(*this, report_of(launch_shape(problem, profile_)));
}

Fp8Recipe ProfileBackend::fp8_recipe() const { return fp8_recipe_of(profile_); }

bool ProfileBackend::gains(const GemmProblem& plain, const GemmProblem& fp8, double pass_bytes,
                           std::string_view tactic) const {
  return moiety::gains(plain, fp8, pass_bytes, profile_, tactic);
}

bool ProfileBackend::gains(const WgradProblem& plain, const WgradProblem& fp8, double pass_bytes,
                           std::string_view tactic) const {
  return moiety::gains(plain, fp8, pass_bytes, profile_, tactic);
}

std::unique_ptr<Step<squares::Params>> ProfileBackend::squares(const SquaresProblem& problem) const {
  return std::make_unique<Described<squares::Params>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<squares::DgluParams>> ProfileBackend::dglu_squares(
    const DgluSquaresProblem& problem) const {
  return std::make_unique<Described<squares::DgluParams>>(*this, report_of(launch_shape(problem, profile_)));
}

std::unique_ptr<Step<plain_rows::Params>> ProfileBackend::plain_rows(const plain_rows::Spec& /*spec*/,
                                                                     int /*max_sms*/) const {
  return std::make_unique<Described<plain_rows::Params>>(*this, report_of(LaunchShape{}));
}

std::vector<i64> ProfileBackend::read(const IndexVector& /*indices*/, i32 /*count*/,
                                      Stream /*stream*/) const {
  refuse_to_run();
}

}  // namespace moiety::ops
