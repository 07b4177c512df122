// The wgmma GEMM's tactics: how each fits a problem, when it cannot run, and what it costs.
#include <array>

#include "src/plan/families/wgmma/family.h"
#include "src/plan/families/wgmma/gemm_kernel.h"
#include "src/plan/refusals.h"
#include "src/plan/tma_operands.h"

namespace moiety::wgmma {
namespace {

// Staging is left out: it gets the shared memory that the stages leave. With one block on an SM, an H100
// would have room for fewer than 16 clusters of 8.
constexpr std::array kTactics = {
    Tactic{.consumers = 1, .max_tokens = 32, .stages = 10, .cluster = 1},
    Tactic{.consumers = 1, .max_tokens = 64, .stages = 8, .cluster = 1},
    Tactic{.consumers = 1, .max_tokens = 128, .stages = 6, .cluster = 1},
    Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 1},
    Tactic{.consumers = 2, .max_tokens = 160, .stages = 4, .cluster = 2},
    Tactic{.consumers = 2, .max_tokens = 192, .stages = 3, .cluster = 2},
    Tactic{.consumers = 1, .max_tokens = 32, .stages = 3, .cluster = 8, .blocks_per_sm = 2, .splits_k = true},
};

// With quantized weights, stages are the most that are of use, and a format gets what fits. Promoted sums
// leave room for 128 tokens.
constexpr std::array kFp8Tactics = {
    Tactic{.consumers = 1, .max_tokens = 64, .stages = 8, .cluster = 1},
    Tactic{.consumers = 1, .max_tokens = 128, .stages = 6, .cluster = 1},
    Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 1},
    Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 2},
    Tactic{.consumers = 2, .max_tokens = 144, .stages = 4, .cluster = 2},
};

// One consumer cannot decode as fast as memory delivers, so every SM has two or three. Packed weights are too
// small for a pair to gain by sharing them.
constexpr std::array kPackedTactics = {
    Tactic{.consumers = 1, .max_tokens = 32, .stages = 8, .cluster = 1, .blocks_per_sm = 3},
    Tactic{.consumers = 1, .max_tokens = 32, .stages = 8, .cluster = 1, .blocks_per_sm = 2},
    Tactic{.consumers = 1, .max_tokens = 64, .stages = 8, .cluster = 1, .blocks_per_sm = 2},
    Tactic{.consumers = 2, .max_tokens = 64, .stages = 8, .cluster = 1},
    Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 1},
    Tactic{.consumers = 2, .max_tokens = 160, .stages = 5, .cluster = 1},
};

// Those weights decoded to FP8, with partial sums beside.
constexpr std::array kPromotedPackedTactics = {
    Tactic{.consumers = 1, .max_tokens = 32, .stages = 8, .cluster = 1, .blocks_per_sm = 2},
    Tactic{.consumers = 2, .max_tokens = 96, .stages = 6, .cluster = 1},
};

std::span<const Tactic> tactics_for(const GemmSpec& spec) {
  if (spec.codes == DType::none) return kTactics;
  if (spec.form.is_fp8() && !spec.transposed) return kFp8Tactics;
  if (spec.x_zipped && promotes(spec)) return kPromotedPackedTactics;
  return kPackedTactics;
}

bool needs_few_registers(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  const bool has_plain_codes = spec.codes == DType::e2m1x2 || packed::folds_scales(spec.input, spec.unit());
  return has_plain_codes && !spec.x_zipped && !spec.transposed && !spec.lora.present() &&
         stores_rounded_vectors(problem);
}

// Whether the preactivation, and all that is written with it, come in aligned vectors of 16-bit values.
bool has_training_vectors(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  return bytes_of(spec.output) == kElementBytes && spec.preactivation == spec.output &&
         spec.out_storage == Storage::row_major && problem.columns() % kVectorLength == 0;
}

// See fp8_store.cuh. Keeping the preactivation too leaves no registers for a bias.
bool can_requantize(const Tactic& kernel, const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  const bool can_keep = kernel.flipped && has_training_vectors(problem) && spec.bias == DType::none;
  return kernel.consumers == 2 && spec.form.is_fp8() && is_gated(spec.activation) &&
         problem.columns() % kVectorBytes == 0 && (spec.preactivation == DType::none || can_keep);
}

std::string why_not_zipped(const GemmProblem& problem) {
  if (problem.spec.lora.present()) return "takes no adapter beside weights that are decoded to FP8";
  if (splits_strips(problem, packed::kRows)) return "needs a multiple of 8 gates";
  return {};
}

std::string why_not(const Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  std::string reason =
      problem.spec.x_zipped ? why_not_zipped(problem) : why_not_tensor_cores(problem, device);
  if (!reason.empty()) return reason;
  if (problem.spec.gather && problem.k % kVectorLength != 0)
    return "gathers only rows that are a multiple of 16 bytes";
  if (kernel.blocks_per_sm == 3 && !needs_few_registers(problem))
    return "takes only the simplest weight-only products of FP4 or INT4, for want of registers";
  if (kernel.max_tokens > 160 && problem.spec.preactivation != DType::none)
    return "takes no preactivation, for want of registers";
  if (kernel.max_tokens > 160 && problem.spec.lora.present())
    return "takes no adapter, for want of registers";
  if (kernel.max_tokens > 128) {  // the sums then leave few registers
    if (promotes(problem.spec)) return "needs fast accumulation";
    if (problem.spec.form.zeros != DType::none) return "takes no zeros or zero points";
    if (packed::folds_scales(problem.spec.input, problem.spec.unit()) && !problem.spec.transposed &&
        !stores_rounded_vectors(problem))
      return "takes INT4 only with aligned 16-bit outputs";
  }
  if (problem.spec.requantizes && !can_requantize(kernel, problem)) return kCannotRequantize;
  return {};
}

std::string suffix_of(const Tactic& kernel) {
  if (kernel.splits_k) return "_split";
  if (kernel.blocks_per_sm == 3) return "_triple";
  return kernel.cluster > 1 ? "_pair" : "";
}

// The more of a tile the slices hold, the less of its store the consumers wait for. Tall slices take fewer
// barriers, but there must be two: one is filled while the other drains.
void add_staging(Tactic& kernel, const GemmSpec& spec, int shared_limit) {
  for (const int slice_tokens : {32, 16}) {
    kernel.slice_tokens = slice_tokens;
    for (kernel.slices = std::max(2, ceil_div(kernel.max_tokens, slice_tokens)); kernel.slices >= 2;
         --kernel.slices) {
      if (shared_plan(spec, kernel).bytes <= shared_limit) return;
    }
  }
  kernel.slice_tokens = kernel.slices = 0;
}

// See flipped.cuh, which takes one scale for a block of weights and finds gates and ups in different blocks.
// An adapter's product wants the tokens on the N side.
bool gains_by_flipping(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  const bool whole_blocks = spec.form.square_blocks && !splits_strips(problem, kBlockRows);
  return spec.form.is_fp8() && spec.x_scales == ScaleSpan::block && !gates_alternate(spec) &&
         !spec.lora.present() && (whole_blocks || !has_strip_scales(spec));
}

// With few tokens a thread has fewer sums than weights in a stage, and the registers for a second set of
// them.
bool gains_by_scaling_sums(const Tactic& kernel, const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  return kernel.max_tokens <= 64 && packed::can_scale_sums(spec.input, spec.unit()) && !spec.x_zipped &&
         spec.form.group == packed::kDepth && !problem.batch_invariant && !spec.transposed;
}

// FP8 takes half the time, so a step of it is like a 16-bit one.
//
// However many tokens there are, their products hide only a part of the decoding, and every further tile of a
// group repeats it. So the widest tactic gains even with the fewest stages.
Pace pace_of(const Tactic& kernel, const GemmSpec& spec, const DeviceProfile& device) {
  constexpr double kLoneGapCycles = 240;  // with no second consumer on the SM
  constexpr double kDecodingGapCycles = 150, kDecodingIdleTiles = 0.5;
  const bool decodes = spec.form.is_packed() || spec.transposed;
  const bool alone = kernel.consumers * kernel.blocks_per_sm == 1;
  const double promotion = promotes(spec) ? kPromotionCycles / (alone ? 1 : 2) : 0;
  const double gap = alone ? kLoneGapCycles : (decodes ? kDecodingGapCycles : kGapCycles) * kernel.consumers;
  const double idle_tiles = decodes ? kDecodingIdleTiles : kIdleTiles;
  return {.macs_per_cycle = macs_per_cycle(device) * (is_fp8(spec.input) ? 2 : 1),
          .gap_cycles = promotion + gap,
          .store_cycles = kStoreCycles * kernel.consumers,
          .memory_stall = decodes ? 0 : tma::memory_stall(kernel.stages * kernel.blocks_per_sm),
          .idle_tiles = kernel.blocks_per_sm == 2 && !kernel.splits_k ? 1.5 * idle_tiles : idle_tiles,
          .least_waves = kernel.blocks_per_sm == 3 ? 4.0 : 1};
}

// Below it, reading the weights from shared memory takes longer than multiplying, or decoding them does. That
// is quicker beside mma.sync, which takes most tiles if the groups have a few rows. A warp's decoding is
// bound by its instructions' latency, so a third consumer gains an eighth.
int fewest_tokens(const Tactic& kernel, const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  if (spec.x_zipped) return 160;
  if (kernel.flipped || spec.transposed) return 64;
  if (!spec.form.is_packed()) return 48;
  const bool by_warps =
      multiplies_by_warps(spec, kernel) && problem.likely_rows() <= i64{kWarpTileTokens / 2} * problem.groups;
  const bool decodes_cheaply = kernel.scales_sums || packed::folds_scales(spec.input, spec.unit());
  const int tokens = decodes_cheaply ? (by_warps ? 32 : 56) : (by_warps ? 48 : 64);
  // Wide tactics have fewer stages, and fewer registers to decode ahead, which slows their narrow tiles.
  if (kernel.max_tokens > 64) return tokens + (kernel.max_tokens > 128 ? 8 : 4);
  return kernel.blocks_per_sm == 3 ? tokens * 7 / 8 : tokens;
}

GemmTactic fit(Tactic kernel, const GemmProblem& problem, const DeviceProfile& device) {
  const int limit = device.shared_limit(kernel.blocks_per_sm);
  const bool staged = stores_rounded_vectors(problem) || problem.spec.requantizes;
  const bool trains = problem.spec.preactivation != DType::none;
  kernel.flipped = (staged || trains) && kernel.max_tokens == kPanelRows && gains_by_flipping(problem);
  kernel.feeds_gradient = problem.spec.gradient.present && has_training_vectors(problem) && !kernel.splits_k;
  kernel.scales_sums = gains_by_scaling_sums(kernel, problem);
  kernel.carries = adds_in_chains(problem.spec) && problem.k > kChainDepth && !problem.spec.fast_accumulation;
  if (problem.spec.codes != DType::none) {
    // The ring leaves room for the least staging. Requantizing needs no more: it leaves nothing in flight.
    kernel.slices = staged ? 2 : 0;
    kernel.slice_tokens = !staged ? 0 : problem.spec.requantizes && !kernel.flipped ? 32 : 16;
    while (kernel.stages > 2 && shared_plan(problem.spec, kernel).bytes > limit) --kernel.stages;
  }
  if (staged && !problem.spec.requantizes && !kernel.flipped) add_staging(kernel, problem.spec, limit);

  const GemmSpec& spec = problem.spec;
  GemmTactic tactic{};
  tactic.kernel = gemm_kernel(problem, kernel);
  tactic.report = {.name = concat("wgmma_", kernel.weight_rows(), "x", kernel.max_tokens, suffix_of(kernel)),
                   .shared_bytes = shared_plan(spec, kernel).bytes,
                   .refused = why_not(kernel, problem, device),
                   .blocks_per_sm = kernel.blocks_per_sm};
  tactic.pace = pace_of(kernel, spec, device);
  tactic.threads = kernel.threads();
  tactic.cluster = kernel.cluster;
  // Warpgroups that trade registers wait for ever unless they start with these.
  tactic.registers = kernel.moves_registers() ? kernel.even_registers() : 0;
  tactic.tile = tile_shape(spec, kernel);
  tactic.weight_rows = kernel.weight_rows();
  tactic.fewest_tokens = fewest_tokens(kernel, problem);
  tactic.row_sum_parts = ceil_div(problem.n, kPanelRows);
  tactic.k_parts = kernel.k_parts();
  tactic.draws_tiles = !kernel.splits_k;
  return tactic;
}

}  // namespace

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device) {
  std::vector<GemmTactic> tactics;
  for (const Tactic& tactic : tactics_for(problem.spec)) tactics.push_back(fit(tactic, problem, device));
  return tactics;
}

}  // namespace moiety::wgmma
