#include "src/cuda/collector.h"

#include <bitset>

#include "kernels/common/steps/moe_launch.h"
#include "src/cuda/device.h"
#include "src/plan/families/small_batch.h"
#include "src/plan/logits.h"
#include "src/plan/planner.h"
#include "src/plan/wgrad.h"

namespace moiety::cuda {
namespace {

// What a plan may ask, where the other answer would lead to other kernels. Four products each choose whether
// to run in FP8, and a shared expert's may choose the opposite.
enum Question : u8 {
  kForgoesRequantizing,
  kGatheringGemm,
  kOtherGemm,
  kWgradOfDout,
  kOtherWgrad,
  kSharedDiffers,
  kQuestions
};
using Questions = std::bitset<kQuestions>;

// Notes the kernels of each step that it is asked for.
class Collector final : public ops::ProfileBackend {
 public:
  Collector(const DeviceProfile& profile, Wanted& wanted, Tactics tactics, Questions affirmed)
      : ProfileBackend(profile), wanted_(wanted), tactics_(tactics), affirmed_(affirmed) {
    // For separate weights, which need the same kernels otherwise.
    want(upload_source(kFewUploadWords));
    want(upload_source(kMostUploadWords));
  }

  Questions asked() const { return asked_; }

  std::unique_ptr<GemmStep> gemm(const GemmProblem& problem, std::string_view name) const override {
    if (problem.spec.codes != DType::none) {  // for weights that are quantized or dequantized on the card
      want(convert_source());
      want(transfer_source());
      want(dequantize_source());
    }
    GemmProblem variant = problem;
    for (const bool batch_invariant : {false, true}) {
      variant.batch_invariant = batch_invariant;
      want_among(list_tactics(variant, profile()));
    }
    return ProfileBackend::gemm(problem, name);
  }
  // As if a tactic were named that cannot quantize its output, which then takes a pass of its own.
  bool has_tensor_cores_for(const GemmProblem& problem, std::string_view name) const override {
    return !(problem.spec.requantizes && answer(kForgoesRequantizing)) &&
           ProfileBackend::has_tensor_cores_for(problem, name);
  }
  std::unique_ptr<Step<RouteParams>> route(const RouteProblem& problem) const override {
    want(route_source(problem.experts));
    return ProfileBackend::route(problem);
  }
  // Declining it makes the plan go on to ask for the sorted layer's kernels too.
  Verdict judge(const SmallBatchProblem& problem) const override {
    if (ProfileBackend::judge(problem).refused.empty()) want(small_batch_source(problem));
    SmallBatchProblem invariant = problem;
    invariant.gemm.batch_invariant = true;
    if (ProfileBackend::judge(invariant).refused.empty()) want(small_batch_source(invariant));
    return {};
  }
  Verdict judge(const SlotLoraProblem& problem) const override {
    want(slot_lora_source(problem));
    return {};
  }
  std::unique_ptr<Step<LoraStepParams>> lora(const LoraProblem& problem) const override {
    want(lora_source(problem));
    return ProfileBackend::lora(problem);
  }
  Verdict judge(const LogitsProblem& problem) const override {
    LogitsProblem variant = problem;
    for (const bool batch_invariant : {false, true}) {
      variant.gemm.batch_invariant = batch_invariant;
      if (ProfileBackend::judge(variant).refused.empty()) want(logits_source(variant));
    }
    return {};
  }
  std::unique_ptr<Step<SortParams>> sort(const SortProblem& problem) const override {
    want(sort_source(problem));
    if (problem.routes()) want(route_source(problem.router_experts));  // for a caller who routes first
    return ProfileBackend::sort(problem);
  }
  std::unique_ptr<Step<reorder::Params>> reorder(const ReorderProblem& problem) const override {
    want(reorder_source());
    return ProfileBackend::reorder(problem);
  }
  std::unique_ptr<Step<SpreadParams>> spread(const SpreadProblem& problem) const override {
    want(spread_source(problem.spec));
    return ProfileBackend::spread(problem);
  }
  std::unique_ptr<Step<recode::Params>> recode(const RecodeProblem& problem) const override {
    want(recode_source(problem.spec));
    return ProfileBackend::recode(problem);
  }
  std::unique_ptr<Step<CombineParams>> combine(const CombineProblem& problem) const override {
    want(combine_source(problem.spec));
    return ProfileBackend::combine(problem);
  }

  std::unique_ptr<WgradStep> wgrad(const WgradProblem& problem, std::string_view name) const override {
    want(wgrad_segments_source(problem.spec));
    want(wgrad_sum_source(problem.spec));
    want_among(list_tactics(problem, profile()));
    return ProfileBackend::wgrad(problem, name);
  }
  std::unique_ptr<Step<plain_rows::Params>> plain_rows(const plain_rows::Spec& spec,
                                                       int max_sms) const override {
    want(plain_rows_source(spec));
    return ProfileBackend::plain_rows(spec, max_sms);
  }
  std::unique_ptr<Step<ColumnSumParams>> column_sums(const ColumnSumProblem& problem) const override {
    want(column_sums_source(problem.spec));
    return ProfileBackend::column_sums(problem);
  }
  std::unique_ptr<Step<RowSumParams>> row_sums(const RowSumProblem& problem) const override {
    want(row_sums_source(problem.spec));
    return ProfileBackend::row_sums(problem);
  }
  std::unique_ptr<Step<RouteGradientParams>> route_gradient(
      const RouteGradientProblem& problem) const override {
    want(route_gradient_source());
    return ProfileBackend::route_gradient(problem);
  }
  std::unique_ptr<Step<dequantize::Params>> dequantize(const DequantizeStepProblem& problem) const override {
    want(dequantize_source());
    return ProfileBackend::dequantize(problem);
  }

  bool gains(const GemmProblem& /*plain*/, const GemmProblem& fp8, double /*pass_bytes*/,
             std::string_view name) const override {
    return is_to_gain(fp8.groups, fp8.spec.gather ? kGatheringGemm : kOtherGemm) &&
           ProfileBackend::has_tensor_cores_for(fp8, name);
  }
  bool gains(const WgradProblem& plain, const WgradProblem& fp8, double /*pass_bytes*/,
             std::string_view name) const override {
    return is_to_gain(fp8.groups, plain.spec.gathered == Gathered::dy ? kWgradOfDout : kOtherWgrad) &&
           has_tactic_for(fp8, profile(), name);
  }
  std::unique_ptr<Step<squares::Params>> squares(const SquaresProblem& problem) const override {
    const auto& [input, grouped, straight, turned] = problem.spec;
    const squares::Scaling scaling = std::max(straight, turned);
    want(squares_source(problem.spec));
    if (!grouped) want(squares_source({input, false, scaling, scaling}));  // for fp8_copy
    return ProfileBackend::squares(problem);
  }
  std::unique_ptr<Step<squares::DgluParams>> dglu_squares(const DgluSquaresProblem& problem) const override {
    want(dglu_squares_source(problem.gemm, problem.spec));
    return ProfileBackend::dglu_squares(problem);
  }

 private:
  bool answer(Question question) const {
    asked_.set(question);
    return affirmed_[question];
  }

  bool is_to_gain(i32 groups, Question product) const {
    return answer(product) != (groups == 1 && answer(kSharedDiffers));
  }

  template <class Tactic>
  void want_among(const std::vector<Tactic>& tactics) const {
    const std::string& chosen = fastest(tactics).report.family;
    for (const Tactic& tactic : tactics) {
      if (!tactic.refused() && (tactics_ == Tactics::all || tactic.report.family == chosen))
        want(tactic.kernel->source());
    }
  }

  void want(const KernelSource& source) const {
    wanted_.emplace(kernel_key(source, profile().target()), source);
  }

  Wanted& wanted_;
  Tactics tactics_;
  Questions affirmed_;
  mutable Questions asked_;
};

}  // namespace

// An answer may lead to further questions, so a plan is made until all that it has asked have had every
// answer.
void collect(Wanted& wanted, const DeviceProfile& profile, const Planning& planning, Tactics tactics) {
  for (const PlanMaker& make : planning(profile)) {
    std::vector<Questions> rounds(1);
    Questions asked;
    for (size_t round = 0; round < rounds.size(); ++round) {
      const Collector collector(profile, wanted, tactics, rounds[round]);
      make(collector);
      for (size_t question = 0; question < kQuestions; ++question) {
        if (asked[question] || !collector.asked()[question]) continue;
        asked.set(question);
        for (Questions earlier : std::vector(rounds)) rounds.push_back(earlier.set(question));
      }
    }
  }
}

}  // namespace moiety::cuda
