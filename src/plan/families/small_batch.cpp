#include "src/plan/families/small_batch.h"

#include <algorithm>
#include <cmath>

#include "kernels/moe/small_batch/plan.h"
#include "src/plan/cost.h"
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

// One kernel serves every storage of out, and every adapter.
GemmSpec compiled(GemmSpec spec) {
  spec.out_storage = Storage::strided;
  spec.lora = {};
  return spec;
}

const GemmSpec& shared_spec(const SmallBatchProblem& problem) {
  return problem.shared ? problem.shared->spec : problem.gemm.spec;
}

Rings rings_of(const SmallBatchProblem& problem) {
  return Rings::of(problem.gemm.spec, shared_spec(problem), problem.gemm.batch_invariant);
}

i64 blocks_for(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const GemmProblem& gemm = problem.gemm;
  const i64 most = gemm.spec.gather
                       ? i64{gemm.rows} * ceil_div(gemm.n, kRows) +
                             (problem.shared ? ceil_div(problem.shared->n, kRows) : 0)
                       : ceil_div(gemm.n, gemm.spec.form.is_packed() ? packed::kRows : kFewestDownColumns);
  return std::clamp<i64>(most, 1, is_capped(gemm.max_sms, device) ? gemm.max_sms : device.sms);
}

// Of OrderedTokens, for the most groups that a block of the up GEMM can have pieces of: those that lie wholly
// within its run, and one at each end. UpWork lengthens a run by less than two units.
i64 ordered_bytes(const SmallBatchProblem& problem, const DeviceProfile& device) {
  if (!problem.sorted_up.any()) return 0;
  const GemmProblem &routed = problem.gemm, shared = problem.shared.value_or(GemmProblem{});
  const i64 steps = ceil_div(routed.k, kDepth),
            shared_steps = ceil_div(shared.k, rings_of(problem).shared_depth);
  const i64 group_pieces = std::max<i64>(ceil_div(routed.n, kRows) * steps, 1);
  const i64 pieces = routed.rows * group_pieces + ceil_div(shared.n, kRows) * shared_steps;
  const i64 run = ceil_div(pieces, blocks_for(problem, device)) + 2 * std::max(steps, shared_steps);
  const i64 groups = std::min<i64>(run / group_pieces + 2, routed.rows + shared.groups);
  return groups * ceil_div(std::max(routed.k, shared.k), kDepth) * problem.tokens * kRowBytes;
}

// That a stage has room for.
int staged_tokens(const SmallBatchProblem& problem) { return problem.sorted_up.any() ? 0 : problem.tokens; }

i64 shared_bytes(const SmallBatchProblem& problem, const DeviceProfile& device, int warps) {
  return rings_of(problem).shared_bytes(warps, staged_tokens(problem)) + ordered_bytes(problem, device);
}

// Tokens in order may leave room for too few warps in half an SM. The up GEMM then takes all of it.
int warps_that_fit(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const Rings rings = rings_of(problem);
  const auto within = [&](int limit) {
    return static_cast<int>(
        std::clamp<i64>((limit - shared_bytes(problem, device, 0)) / rings.ring_bytes(staged_tokens(problem)),
                        0, rings.most_warps));
  };
  const int whole = within(device.shared_limit(1)), half = within(device.shared_limit(2) - kPastHalf);
  return !device.has_dependent_launch() || (problem.sorted_up.any() && 4 * half < 3 * whole) ? whole : half;
}

// A sorted layer quantizes x for FP8 weights, and may fuse a row's factor with its bias.
std::string why_not_in_order(const GemmSpec& spec) {
  if (spec.lora.present()) return "is not batch-invariant with adapters";
  if (spec.form.is_fp8()) return "is not batch-invariant with FP8 products";
  if (spec.form.row_factors && spec.bias != DType::none)
    return "is not batch-invariant with both a bias and scales for whole rows";
  return {};
}

// Of the routed experts' weights, or the shared one's.
std::string why_not_weights(const GemmProblem& gemm, bool batch_invariant) {
  if (gemm.spec.preactivation != DType::none) return "keeps no preactivation";
  if (std::string reason = why_not_arranged(gemm); !reason.empty()) return reason;
  if (gemm.spec.form.is_packed() && is_gated(gemm.spec.activation) && gemm.columns() % packed::kRows != 0)
    return "needs a multiple of 8 gates";
  if (bytes_of(gemm.spec.input) != kElementBytes) return "needs bfloat16 or float16 inputs";
  if (gemm.groups == 0 || gemm.n == 0 || gemm.k == 0) return "needs weights that are not empty";
  if (gemm.spec.x_storage != Storage::row_major || gemm.spec.w_storage != Storage::row_major ||
      gemm.k * i64{gemm.spec.form.is_fp8() ? 1 : kElementBytes} % kVectorBytes != 0) {
    return "needs contiguous rows of x and w that start and end on 16-byte boundaries";
  }
  if (1.0 * gemm.rows * round_up(gemm.n, kRows) * round_up(gemm.k, kDepth) > kMostWeightsRead)
    return "reads at most 2^40 weights";
  return batch_invariant ? why_not_in_order(gemm.spec) : "";
}

std::string why_not(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const GemmProblem& gemm = problem.gemm;
  if (!device.has_async_copy())
    return concat("needs compute capability 8.0 or later; ", device.name, " is older");
  if (problem.tokens > kMaxTokens) return concat("takes at most ", kMaxTokens, " tokens");
  std::string reason = why_not_weights(gemm, gemm.batch_invariant);
  if (reason.empty() && problem.shared) reason = why_not_weights(*problem.shared, gemm.batch_invariant);
  if (!reason.empty()) return reason;
  if (problem.x_columns * i64{kElementBytes} % kVectorBytes != 0)
    return "needs rows of x that end on 16-byte boundaries";

  const Rings rings = rings_of(problem);
  const int warps = warps_that_fit(problem, device);
  if (warps < 1) return concat("needs ", shared_bytes(problem, device, 1), " bytes of shared memory");
  if (const int most = std::min(warps * kWarpSize, kMaxSlots); gemm.rows > most)
    return concat("takes at most ", most, " slots");
  const int routing_bytes =
      std::min(warps, problem.tokens) * route_warp_bytes(route_experts_per_lane(problem.router_experts));
  if (routing_bytes > warps * rings.ring_bytes(staged_tokens(problem)))
    return "has no room to route among so many experts";
  return {};
}

bool has_tma_family(Work work, const DeviceProfile& device) {
  return std::ranges::any_of(families(), [&](const Family& family) {
    return family.uses_tma && why_unavailable(family, device).empty() &&
           why_withheld(family, work, device).empty();
  });
}

// Against the GEMM's half of a sorted layer. Both read the same weights once. This kernel saves a launch and
// a ramp, but streams a little slower than TMA does. With quantized weights its warps are the limit, and
// more tokens leave room for fewer of them. Measured on an H100.
double seconds_saved(const SmallBatchProblem& problem, const DeviceProfile& device) {
  constexpr double kFixedSeconds = 3e-6;
  constexpr double kSlowdown = 0.02, kSlowdownPerToken = 0.005;
  constexpr double kPackedCycles = 1600, kFp8Cycles = 1950;  // of one warp, for a stage
  constexpr double kChainCycles = 700;                       // likewise, for 16-bit weights in order
  constexpr double kRampSeconds = 2e-6;
  if (!has_tma_family(work_of(problem.gemm), device) || problem.gemm.rows == 0) return kFixedSeconds;
  const GemmProblem& gemm = problem.gemm;
  const double chance = std::min(
      1.0, 1.0 * gemm.likely_rows() / problem.tokens / gemm.groups);  // that a token visits an expert
  const double experts = gemm.groups * (1 - std::pow(1 - chance, problem.tokens));
  const double stages = experts * gemm.n * gemm.k / (kRows * kDepth);
  const double reading = stages * weight_bytes(gemm.spec) / device.memory_bytes_per_second;
  const double slowdown = reading * (kSlowdown + kSlowdownPerToken * problem.tokens);
  const bool quantized = gemm.spec.codes != DType::none;
  if (!quantized && !gemm.batch_invariant) return kFixedSeconds - slowdown;

  // Tokens in order leave room for more warps, but those gain only about half of what their number says.
  SmallBatchProblem unsorted = problem;
  unsorted.sorted_up = {};
  const double warps = (warps_that_fit(problem, device) + warps_that_fit(unsorted, device)) / 2.0;
  // In order, no warp has less than a whole pass.
  const double warp_stages =
      std::max(stages / (device.sms * warps), gemm.batch_invariant ? 1.0 * gemm.k / kDepth : 0);
  const double multiplying = warp_stages *
                             (gemm.spec.form.is_fp8() ? kFp8Cycles
                              : quantized             ? kPackedCycles
                                                      : kChainCycles) /
                             device.clock_hz;
  // The estimate lets a token's slots meet at one expert, and so has fewer to read.
  const double like_for_like = groups_with_rows(gemm.likely_rows(), gemm.groups) / experts;
  return choose_tactic(sorted_problem(problem), device, {}).tactic.report.estimated_seconds -
         std::max((reading + slowdown) * like_for_like, multiplying) - kRampSeconds;
}

// Of those in which a sorted layer would put rows in their weights' order.
double seconds_of_passes(const SmallBatchProblem& problem) {
  constexpr double kPassSeconds = 2e-6;
  const auto passes = [](Sorted sorted) { return (sorted.routed ? 1 : 0) + (sorted.shared ? 1 : 0); };
  return kPassSeconds * (passes(problem.sorted_up) + passes(problem.sorted_down));
}

}  // namespace

KernelSource small_batch_source(const SmallBatchProblem& problem) {
  const GemmSpec routed = compiled(problem.gemm.spec), shared = compiled(shared_spec(problem));
  // Padding can make sorted weights deeper than others of their spec.
  const bool mixed =
      shared != routed || (routed.gather && problem.shared && problem.shared->k != problem.gemm.k);
  return {"kernels/moe/small_batch/kernel.cu", "moiety_small_batch",
          configuration("kernels/moe/small_batch/plan.h",
                        constant(routed, "GemmSpec kRouted") + constant(shared, "GemmSpec kShared") +
                            constant("small_batch::Variant kVariant", problem.shared.has_value(), mixed,
                                     problem.gemm.batch_invariant, problem.sorted_up.routed,
                                     problem.sorted_up.shared, problem.sorted_down.routed,
                                     problem.sorted_down.shared, problem.gemm.spec.lora.present()) +
                            router_constant(problem.router_experts) + constant(problem.gate))};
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

Verdict judge(const SmallBatchProblem& problem, const DeviceProfile& device) {
  std::string refused = why_not(problem, device);
  if (refused.empty()) refused = why_not_like_mma(sorted_problem(problem), device);
  if (!refused.empty()) return {std::move(refused)};
  return {.seconds_saved = seconds_saved(problem, device) + seconds_of_passes(problem)};
}

LaunchShape launch_shape(const SmallBatchProblem& problem, const DeviceProfile& device) {
  const int warps = warps_that_fit(problem, device);
  return {blocks_for(problem, device), warps * kWarpSize,
          !problem.gemm.spec.gather && device.has_dependent_launch()
              ? device.shared_limit(2) + kPastHalf
              : static_cast<int>(shared_bytes(problem, device, warps))};
}

// Both are bound by what one SM can read. A sorted layer gives each step of the rank an SM of its own, and
// its GEMMs read b. This kernel reads whole factors, but those of the up adapter beside the up GEMM.
Verdict judge(const SlotLoraProblem& problem, const DeviceProfile& device) {
  constexpr double kLaunchSeconds = 3e-6;
  const auto seconds = [&](const LoraSpec& spec, double rank, double width) {
    return rank * width * bytes_of(spec.factors[spec.has(0) ? 0 : 1]) /
           (device.l2_bytes_per_cycle * device.clock_hz);
  };
  const auto& [up_a, up_b, down_a, down_b] = problem.spec;
  const double hidden = problem.hidden, intermediate = problem.intermediate;
  double sorted = 0, own = 0;
  if (up_a.present()) {
    sorted += kLaunchSeconds + seconds(up_a, kRankStep, hidden);
    if (!device.has_dependent_launch()) own += seconds(up_a, problem.up_rank, hidden + 2 * intermediate);
  }
  if (down_a.present()) {
    sorted += kLaunchSeconds + seconds(down_a, kRankStep, intermediate);
    own += seconds(down_a, problem.down_rank, hidden + intermediate);
  }
  return {.seconds_saved = sorted - own - kLaunchSeconds};
}

KernelSource slot_lora_source(const SlotLoraProblem& problem) {
  const auto& [up_a, up_b, down_a, down_b] = problem.spec;
  // Of the up GEMM it needs only the activation.
  const GemmSpec up{.input = problem.up.input,
                    .activation = problem.up.activation,
                    .layout = problem.up.layout,
                    .expert_activation = problem.up.expert_activation,
                    .lora = {.shrunk = problem.up.input}};
  return {"kernels/lora/slots.cu", "moiety_lora_slots",
          configuration("kernels/moe/small_batch/plan.h",
                        constant(up) + constant("SlotLoraSpec kLora", up_a, up_b, down_a, down_b))};
}

LaunchShape launch_shape(const SlotLoraProblem& problem, const DeviceProfile& device) {
  return {is_capped(problem.max_sms, device) ? std::min(problem.slots, problem.max_sms) : problem.slots,
          kLoraThreads, sizeof(LoraSums)};
}

}  // namespace moiety
