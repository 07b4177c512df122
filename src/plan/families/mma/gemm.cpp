// The mma GEMM: its tactics, how each fits a problem, when it cannot run, what it costs, and its source.
#include <array>

#include "kernels/gemm/mma/plan.h"
#include "src/plan/families/mma/family.h"
#include "src/plan/refusals.h"

namespace moiety::mma {
namespace {

// Stages and blocks are the most that are of use. A card gets what fits.
constexpr std::array kTactics = {
    Tactic{.panels = 1, .max_tokens = 32, .row_warps = 4, .token_warps = 1, .stages = 5, .blocks_per_sm = 2},
    Tactic{.panels = 1, .max_tokens = 64, .row_warps = 4, .token_warps = 1, .stages = 4, .blocks_per_sm = 2},
    Tactic{.panels = 1, .max_tokens = 128, .row_warps = 4, .token_warps = 2, .stages = 4, .blocks_per_sm = 1},
    Tactic{.panels = 2, .max_tokens = 128, .row_warps = 4, .token_warps = 2, .stages = 4, .blocks_per_sm = 1},
};

constexpr std::array kFp8Tactics = {
    Tactic{.panels = 1, .max_tokens = 32, .row_warps = 4, .token_warps = 1, .stages = 5, .blocks_per_sm = 2},
    Tactic{.panels = 1, .max_tokens = 128, .row_warps = 4, .token_warps = 2, .stages = 4, .blocks_per_sm = 1},
};

// No two warps share a row, which they would both decode.
constexpr std::array kPackedTactics = {
    Tactic{.panels = 1, .max_tokens = 32, .row_warps = 4, .token_warps = 1, .stages = 5, .blocks_per_sm = 2},
    Tactic{.panels = 1, .max_tokens = 64, .row_warps = 4, .token_warps = 1, .stages = 4, .blocks_per_sm = 2},
    Tactic{.panels = 2, .max_tokens = 96, .row_warps = 8, .token_warps = 1, .stages = 4, .blocks_per_sm = 1},
};

std::span<const Tactic> tactics_for(const GemmSpec& spec) {
  if (spec.codes == DType::none) return kTactics;
  if (spec.form.is_fp8() && !spec.transposed) return kFp8Tactics;
  return kPackedTactics;
}

class GemmKernel final : public FamilyKernel<GemmParams> {
 public:
  GemmKernel(const GemmSpec& spec, const Tactic& tactic) : spec_(spec), tactic_(tactic) {}

  KernelSource source() const override {
    const auto& [panels, max_tokens, row_warps, token_warps, stages, blocks_per_sm, ragged, rounds_first,
                 row_bytes] = tactic_;
    return {"kernels/gemm/mma/kernel.cu", "moiety_gemm_mma",
            configuration(
                "kernels/gemm/mma/plan.h",
                constant(spec_) + constant("mma::Tactic kTactic", panels, max_tokens, row_warps, token_warps,
                                           stages, blocks_per_sm, ragged, rounds_first, row_bytes))};
  }

  void launch(const GemmParams& params, const Launcher& launcher) const override {
    if (!spec_.joins_shared) return launcher.launch(&params);
    const GemmParams both[] = {params, *params.shared};
    launcher.launch(both);
  }

 private:
  GemmSpec spec_;
  Tactic tactic_;
};

std::string why_not(const Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  if (std::string reason = why_not_input(problem.spec.input, device); !reason.empty()) return reason;
  if (problem.spec.requantizes) return kCannotRequantize;
  if (const WeightForm& form = problem.spec.form; form.is_packed()) {
    const bool adds_zeros = form.zeros != DType::none && form.zeros != DType::int16;
    const bool holds_bytes = !device.has_async_copy() && !is_paired(problem.spec.codes);
    if (kernel.max_tokens > (holds_bytes ? 32 : 64) && (holds_bytes || adds_zeros))
      return "needs more registers for this format than there are";
  }
  if (problem.spec.codes != DType::none && problem.k % kVectorLength != 0)
    return "needs rows of x that are a multiple of 16 bytes";
  return why_not_tensor_cores(problem, device);
}

Pace pace_of(const Tactic& kernel, const GemmSpec& spec, const DeviceProfile& device) {
  const double speed = is_fp8(spec.input) && device.has_fast_fp8_mma() ? 2 : 1;
  return {
      .macs_per_cycle = kEfficiency * device.mma_macs_per_cycle * speed,
      .gap_cycles = kGapCycles * (spec.codes != DType::none ? 2 : 1),  // quantized stages are twice as deep
      .store_cycles = kStoreCycles * kernel.panels,
      .memory_stall = kMemoryStall};
}

// A second block on the SM works while the first finds its next tile and stores, so it comes before a deep
// ring.
GemmTactic fit(Tactic kernel, const GemmProblem& problem, const DeviceProfile& device) {
  kernel.ragged = problem.k % kVectorLength != 0 ||
                  (problem.spec.w_storage == Storage::column_major && problem.n % kVectorLength != 0);
  // There are no registers to load a bias for every sum at once.
  kernel.rounds_first = stores_rounded_vectors(problem) && problem.spec.row_bias == DType::none;
  const auto stages_that_fit = [&] {
    return device.shared_limit(kernel.blocks_per_sm) / shared_plan(problem.spec, kernel).stage_bytes;
  };
  while (kernel.blocks_per_sm > 1 && stages_that_fit() < kFewestStages) --kernel.blocks_per_sm;
  // Stages of half the depth keep loads in flight where a lone block would have only two. They also halve the
  // loader's addresses, whose registers an adapter needs in the widest tile.
  const bool waits = kernel.blocks_per_sm == 1 && stages_that_fit() == kFewestStages;
  const bool crowded = kernel.panels > 1 && problem.spec.lora.present();
  if (device.has_async_copy() && problem.spec.codes == DType::none && (waits || crowded))
    kernel.row_bytes /= 2;
  kernel.stages =
      device.has_async_copy() ? std::clamp(stages_that_fit(), kFewestStages, kernel.stages) : kFewestStages;

  constexpr int kTokensPerDecoding = 48;  // multiplying them takes as long as decoding the weights
  const GemmSpec& spec = problem.spec;
  GemmTactic tactic{};
  tactic.kernel = std::make_shared<GemmKernel>(spec, kernel);
  tactic.report = {.name = concat("mma_", kernel.weight_rows(), "x", kernel.max_tokens),
                   .shared_bytes = shared_plan(spec, kernel).bytes,
                   .refused = why_not(kernel, problem, device),
                   .blocks_per_sm = kernel.blocks_per_sm};
  tactic.pace = pace_of(kernel, spec, device);
  tactic.threads = kernel.threads();
  tactic.tile = tile_shape(spec, kernel);
  tactic.weight_rows = kernel.weight_rows();
  tactic.fewest_tokens = token_sheets(spec) > 1 ? kTokensPerDecoding : tactic.tile.step;
  tactic.row_sum_parts = ceil_div(problem.n, kernel.weight_rows()) * kernel.row_warps;
  return tactic;
}

}  // namespace

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device) {
  std::vector<GemmTactic> tactics;
  for (const Tactic& tactic : tactics_for(problem.spec)) tactics.push_back(fit(tactic, problem, device));
  return tactics;
}

}  // namespace moiety::mma
