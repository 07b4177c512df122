#include "src/tune/problem.h"

#include "src/plan/planner.h"
#include "src/plan/wgrad.h"

namespace moiety::tune {

const char* operation_of(const Problem& problem) {
  return std::holds_alternative<GemmProblem>(problem) ? "gemm" : "wgrad";
}

Extents extents_of(const Problem& problem) {
  Extents extents = std::visit([](const auto& p) { return Extents{p.rows, p.groups, p.n, p.k}; }, problem);
  if (const auto* const gemm = std::get_if<GemmProblem>(&problem)) extents.rows = gemm->likely_rows();
  return extents;
}

Problem with_rows(Problem problem, i32 rows) {
  std::visit([rows](auto& p) { p.rows = rows; }, problem);
  if (auto* const gemm = std::get_if<GemmProblem>(&problem)) gemm->expected_rows = 0;
  return problem;
}

std::vector<TacticReport> tactics_of(const Problem& problem, const DeviceProfile& device) {
  std::vector<TacticReport> reports;
  std::visit(
      [&](const auto& p) {
        for (const auto& tactic : list_tactics(p, device)) reports.push_back(tactic.report);
      },
      problem);
  return reports;
}

bool is_worth_tuning(const Problem& problem, const DeviceProfile& device) {
  const auto [rows, groups, n, k] = extents_of(problem);
  if (rows == 0 || groups == 0 || n == 0 || k == 0) return false;
  const auto* const gemm = std::get_if<GemmProblem>(&problem);
  // Only one family takes a quantized wgrad at FP8's rate, and it has at most two tactics.
  if (gemm == nullptr) return !std::get<WgradProblem>(problem).spec.is_quantized();
  return gemm->spec.codes == DType::none || has_tensor_cores_for(*gemm, device, {});
}

}  // namespace moiety::tune
