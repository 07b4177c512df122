// The tcgen05 GEMM's tactics: how each fits a problem, when it cannot run, and what it costs. Nothing here
// was measured; docs/blackwell.md has the arithmetic.
#include <array>

#include "kernels/gemm/tcgen05/plan.h"
#include "src/plan/families/tcgen05/family.h"
#include "src/plan/refusals.h"
#include "src/plan/tma_operands.h"

namespace moiety::tcgen05 {
namespace {

// Each gets as many stages as fit.
constexpr Tactic kNarrow{.panels = 1, .max_tokens = 32, .blocks = 1, .finishers = 1};
constexpr Tactic kSquare{.panels = 1, .max_tokens = 128, .blocks = 1, .finishers = 2};
constexpr Tactic kWidePair{.panels = 1, .max_tokens = 256, .blocks = 2, .finishers = 2};
// It leaves a quarter of tensor memory for slots.
constexpr Tactic kSlottedPair{.panels = 1, .max_tokens = 192, .blocks = 2, .finishers = 2};
// Only this has a whole block of FP8 scales in a GLU's output.
constexpr Tactic kTall{.panels = 2, .max_tokens = 128, .blocks = 1, .finishers = 2};

std::span<const Tactic> tactics_for(const GemmSpec& spec) {
  static constexpr std::array kHalf = {kNarrow, kSquare, kWidePair};
  static constexpr std::array kFp8 = {kNarrow, kSquare, kTall, kWidePair};
  static constexpr std::array kPacked = {kNarrow, kSquare, kSlottedPair};
  if (spec.form.is_packed()) return kPacked;
  if (spec.form.is_fp8()) return kFp8;
  return kHalf;
}

class Kernel final : public tma::GemmKernel<Arguments> {
 public:
  Kernel(const GemmProblem& problem, const Tactic& tactic)
      : GemmKernel(problem, weight_bytes(problem.spec, tactic.weight_rows())), tactic_(tactic) {}

  KernelSource source() const override {
    const auto& [panels, max_tokens, blocks, finishers, stages] = tactic_;
    return {"kernels/gemm/tcgen05/kernel.cu", "moiety_gemm_tcgen05",
            configuration("kernels/gemm/tcgen05/plan.h",
                          constant(spec()) + constant("tcgen05::Tactic kTactic", panels, max_tokens, blocks,
                                                      finishers, stages))};
  }

 private:
  Tactic tactic_;
};

std::string why_not(const Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  const GemmSpec& spec = problem.spec;
  if (spec.requantizes && (kernel.panels != 2 || spec.preactivation != DType::none ||
                           !is_gated(spec.activation) || problem.columns() % kVectorBytes != 0))
    return kCannotRequantize;
  if (spec.is_block_scaled()) return why_not_block_scaled(problem);
  if (spec.gather && problem.k % kVectorLength != 0)
    return "gathers only rows that are a multiple of 16 bytes";
  return why_not_tensor_cores(problem, device);
}

Pace pace_of(const Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  // Scaling a stage's sums takes two instructions each, on 128 lanes, and a load for every 16.
  constexpr double kScaledMacsPerCycle = kFp8Block * 128 / 2.5;
  constexpr double kStoreCycles = 10;  // for a token of one panel
  const GemmSpec& spec = problem.spec;
  const double rate = macs_per_cycle(device) * stage_depth(spec) / (token_sheets(spec) * kDepth);
  // Other sums are stored under the next tile's products, for as long as those last.
  const double hidden_cycles = scales_stages(spec) ? 0 : 1.0 * kPanelRows * problem.k / rate;
  return {.macs_per_cycle = scales_stages(spec) ? std::min(rate, kScaledMacsPerCycle) : rate,
          .gap_cycles = 0,
          .store_cycles = std::max(kStoreCycles - hidden_cycles, 0.0) * kernel.panels * kernel.blocks,
          .memory_stall = tma::memory_stall(kernel.stages)};
}

GemmTactic fit(Tactic kernel, const GemmProblem& problem, const DeviceProfile& device) {
  // Below it, reading or decoding the weights takes longer than multiplying them.
  constexpr int kFewestTokens = 64;
  const GemmSpec& spec = problem.spec;
  kernel.stages = kMostStages;
  while (kernel.stages > 2 && shared_plan(spec, kernel).bytes > device.shared_limit(1)) --kernel.stages;

  GemmTactic tactic{};
  tactic.weight_rows = kernel.blocks * kernel.weight_rows();
  tactic.kernel = std::make_shared<Kernel>(problem, kernel);
  tactic.report = {.name = concat("tcgen05_", tactic.weight_rows, "x", kernel.max_tokens,
                                  kernel.blocks > 1 ? "_pair" : ""),
                   .shared_bytes = shared_plan(spec, kernel).bytes,
                   .refused = why_not(kernel, problem, device),
                   .blocks_per_sm = 1};
  tactic.pace = pace_of(kernel, problem, device);
  tactic.threads = kernel.threads(spec);
  tactic.cluster = kernel.blocks;
  tactic.registers = kernel.moves_registers(spec) ? kernel.even_registers(spec) : 0;
  tactic.tile = tile_shape(spec, kernel);
  tactic.fewest_tokens = kFewestTokens / kernel.blocks;
  tactic.row_sum_parts = ceil_div(problem.n, kPanelRows);
  return tactic;
}

}  // namespace

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device) {
  std::vector<GemmTactic> tactics;
  for (const Tactic& tactic : tactics_for(problem.spec)) tactics.push_back(fit(tactic, problem, device));
  return tactics;
}

}  // namespace moiety::tcgen05
