#include "src/plan/families/small_batch.h"

#include <algorithm>
#include <cmath>

#include "kernels/moe/small_batch/plan.h"
#include "src/plan/planner.h"
#include "src/plan/refusals.h"
#include "src/support/error.h"

namespace moiety {
namespace {

using namespace small_batch;

// Blocks read all of x whatever their share of the columns, so that is not made smaller than this.
constexpr int kFewestDownColumns = 4;
// Pieces are counted in 32 bits.
constexpr double kMostWeightsRead = 0x1p40;

// With dependent launch the two GEMMs share each SM. Two blocks of one GEMM must not: they would split one
// SM's share of the bandwidth, and all would wait for them. So the down GEMM takes just over half of the
// shared memory, which leaves room for exactly one block of the up GEMM.
constexpr int kPastHalf = 128;  // the granule of allocation

int warps_that_fit(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const int limit =
      device.has_dependent_launch() ? device.shared_limit(2) - kPastHalf : device.shared_limit(1);
  const GemmSpec& spec = problem.gemm.spec;
  return std::min((limit - shared_bytes(spec, 0, problem.tokens)) / ring_bytes(spec, problem.tokens),
                  most_warps(spec));
}

std::string why_not(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const GemmProblem& gemm = problem.gemm;
  if (!device.has_async_copy())
    return concat("needs compute capability 8.0 or later; ", device.name, " is older");
  if (gemm.batch_invariant) return "is not batch-invariant: its order of summing depends on the other tokens";
  if (gemm.spec.preactivation != DType::none) return "keeps no preactivation";
  if (problem.tokens > kMaxTokens) return concat("takes at most ", kMaxTokens, " tokens");
  if (std::string reason = why_not_arranged(gemm); !reason.empty()) return reason;
  if (gemm.spec.form.is_packed() && is_gated(gemm.spec.activation) && gemm.columns() % packed::kRows != 0)
    return "needs a multiple of 8 gates";
  if (bytes_of(gemm.spec.input) != kElementBytes) return "needs bfloat16 or float16 inputs";
  if (gemm.groups == 0 || gemm.n == 0 || gemm.k == 0) return "needs weights that are not empty";
  if (gemm.spec.x_storage != Storage::row_major || gemm.spec.w_storage != Storage::row_major ||
      gemm.k * i64{gemm.spec.form.is_fp8() ? 1 : kElementBytes} % kVectorBytes != 0) {
    return "needs contiguous rows of x and w that start and end on 16-byte boundaries";
  }
  const int warps = warps_that_fit(problem, device);
  if (warps < 1)
    return concat("needs ", shared_bytes(gemm.spec, 1, problem.tokens), " bytes of shared memory");
  if (const int most = std::min(warps * kWarpSize, kMaxSlots); gemm.rows > most)
    return concat("takes at most ", most, " slots");
  if (1.0 * gemm.rows * round_up(gemm.n, kRows) * round_up(gemm.k, kDepth) > kMostWeightsRead)
    return "reads at most 2^40 weights";
  return {};
}

bool has_tma_family(const DeviceProfile& device) {
  return std::ranges::any_of(
      families(), [&](const Family& family) { return family.uses_tma && family.why_absent(device).empty(); });
}

// Against the GEMM's half of a sorted layer. Both read the same weights once. This kernel saves a launch and
// a ramp, but streams a little slower than TMA does. With quantized weights its warps are the limit, and
// more tokens leave room for fewer of them. Measured on an H100.
double seconds_saved(const SmallBatchProblem& problem, const DeviceProfile& device) {
  constexpr double kFixedSeconds = 3e-6;
  constexpr double kSlowdown = 0.02, kSlowdownPerToken = 0.005;
  constexpr double kDecodingCycles = 1600;  // of one warp, for a stage
  constexpr double kRampSeconds = 2e-6;
  if (!has_tma_family(device) || problem.tokens == 0) return kFixedSeconds;
  const GemmProblem& gemm = problem.gemm;
  const double chance =
      std::min(1.0, 1.0 * gemm.rows / problem.tokens / gemm.groups);  // that a token visits an expert
  const double experts = gemm.groups * (1 - std::pow(1 - chance, problem.tokens));
  const double stages = experts * gemm.n * gemm.k / (kRows * kDepth);
  const double reading = stages * weight_bytes(gemm.spec) / device.memory_bytes_per_second;
  if (gemm.spec.codes == DType::none)
    return kFixedSeconds - reading * (kSlowdown + kSlowdownPerToken * problem.tokens);

  const double decoding =
      stages * kDecodingCycles / (device.clock_hz * device.sms * warps_that_fit(problem, device));
  return choose_tactic(sorted_problem(problem), device, {}).tactic.report.estimated_seconds -
         std::max(reading, decoding) - kRampSeconds;
}

}  // namespace

KernelSource small_batch_source(GemmSpec spec) {
  spec.out_storage = Storage::strided;  // one kernel serves them all
  return {"kernels/moe/small_batch/kernel.cu", "moiety_small_batch",
          configuration("kernels/common/steps/gemm.h", constant(spec))};
}

TacticReport small_batch_report(const SmallBatchProblem& problem, const DeviceProfile& device) {
  return {.name = kSmallBatchTactic,
          .family = "mma",
          .shared_bytes = launch_shape(problem, device).shared_bytes,
          .blocks_per_sm = 1};
}

GemmProblem sorted_problem(const SmallBatchProblem& problem) {
  GemmProblem sorted = problem.gemm;
  if (sorted.spec.form.is_fp8()) sorted.spec.input = DType::e4m3;
  return sorted;
}

SmallBatchVerdict judge(const SmallBatchProblem& problem, const DeviceProfile& device) {
  if (std::string refused = why_not(problem, device); !refused.empty()) return {std::move(refused)};
  return {.seconds_saved = seconds_saved(problem, device)};
}

LaunchShape launch_shape(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const GemmProblem& gemm = problem.gemm;
  const bool up = gemm.spec.gather;
  const i64 most_blocks =
      up ? i64{gemm.rows} * ceil_div(gemm.n, kRows)
         : ceil_div(gemm.n, gemm.spec.form.is_packed() ? packed::kRows : kFewestDownColumns);
  const int warps = warps_that_fit(problem, device);
  return {std::clamp<i64>(most_blocks, 1, is_capped(gemm.max_sms, device) ? gemm.max_sms : device.sms),
          warps * kWarpSize,
          !up && device.has_dependent_launch() ? device.shared_limit(2) + kPastHalf
                                               : shared_bytes(gemm.spec, warps, problem.tokens)};
}

}  // namespace moiety
