#include "src/plan/tactic.h"

#include <algorithm>
#include <array>

#include "src/plan/cost.h"
#include "src/plan/launch.h"
#include "src/plan/refusals.h"
#include "src/support/error.h"

namespace moiety {
namespace {

using operand_tile::kVectorLength;

// Staging is left out: it gets the shared memory that the stages leave. With one block on an SM, an H100
// would have room for fewer than 16 clusters of 8.
constexpr std::array kWgmmaTactics = {
    wgmma::Tactic{.consumers = 1, .max_tokens = 32, .stages = 10, .cluster = 1},
    wgmma::Tactic{.consumers = 1, .max_tokens = 64, .stages = 8, .cluster = 1},
    wgmma::Tactic{.consumers = 1, .max_tokens = 128, .stages = 6, .cluster = 1},
    wgmma::Tactic{.consumers = 2, .max_tokens = 160, .stages = 4, .cluster = 2},
    wgmma::Tactic{.consumers = 2, .max_tokens = 192, .stages = 3, .cluster = 2},
    wgmma::Tactic{
        .consumers = 1, .max_tokens = 32, .stages = 3, .cluster = 8, .blocks_per_sm = 2, .splits_k = true},
};

// With quantized weights, stages are the most that are of use, and a format gets what fits. Promoted sums
// leave room for 128 tokens.
constexpr std::array kFp8WgmmaTactics = {
    wgmma::Tactic{.consumers = 1, .max_tokens = 64, .stages = 8, .cluster = 1},
    wgmma::Tactic{.consumers = 1, .max_tokens = 128, .stages = 6, .cluster = 1},
    wgmma::Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 1},
    wgmma::Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 2},
    wgmma::Tactic{.consumers = 2, .max_tokens = 144, .stages = 4, .cluster = 2},
};

// One consumer cannot decode as fast as memory delivers, so every SM has two. Packed weights are too small
// for a pair to gain by sharing them.
constexpr std::array kPackedWgmmaTactics = {
    wgmma::Tactic{.consumers = 1, .max_tokens = 32, .stages = 8, .cluster = 1, .blocks_per_sm = 2},
    wgmma::Tactic{.consumers = 1, .max_tokens = 64, .stages = 8, .cluster = 1, .blocks_per_sm = 2},
    wgmma::Tactic{.consumers = 2, .max_tokens = 128, .stages = 4, .cluster = 1},
    wgmma::Tactic{.consumers = 2, .max_tokens = 160, .stages = 4, .cluster = 1},
};

// Stages and blocks are the most that are of use. A card gets what fits.
constexpr std::array kMmaTactics = {
    mma::Tactic{
        .panels = 1, .max_tokens = 32, .row_warps = 4, .token_warps = 1, .stages = 5, .blocks_per_sm = 2},
    mma::Tactic{
        .panels = 1, .max_tokens = 64, .row_warps = 4, .token_warps = 1, .stages = 4, .blocks_per_sm = 2},
    mma::Tactic{
        .panels = 1, .max_tokens = 128, .row_warps = 4, .token_warps = 2, .stages = 4, .blocks_per_sm = 1},
    mma::Tactic{
        .panels = 2, .max_tokens = 128, .row_warps = 4, .token_warps = 2, .stages = 4, .blocks_per_sm = 1},
};

constexpr std::array kFp8MmaTactics = {
    mma::Tactic{
        .panels = 1, .max_tokens = 32, .row_warps = 4, .token_warps = 1, .stages = 5, .blocks_per_sm = 2},
    mma::Tactic{
        .panels = 1, .max_tokens = 128, .row_warps = 4, .token_warps = 2, .stages = 4, .blocks_per_sm = 1},
};

// No two warps share a row, which they would both decode.
constexpr std::array kPackedMmaTactics = {
    mma::Tactic{
        .panels = 1, .max_tokens = 32, .row_warps = 4, .token_warps = 1, .stages = 5, .blocks_per_sm = 2},
    mma::Tactic{
        .panels = 1, .max_tokens = 64, .row_warps = 4, .token_warps = 1, .stages = 4, .blocks_per_sm = 2},
    mma::Tactic{
        .panels = 2, .max_tokens = 96, .row_warps = 8, .token_warps = 1, .stages = 4, .blocks_per_sm = 1},
};

constexpr std::array kSimtTactics = {
    simt::Tactic{.max_tokens = 16, .blocks_per_sm = 3},
    simt::Tactic{.max_tokens = 64, .blocks_per_sm = 2},
};

std::string name_of(const char* family, int weight_rows, int max_tokens) {
  return concat(family, "_", weight_rows, "x", max_tokens);
}

std::string suffix_of(const wgmma::Tactic& kernel) {
  if (kernel.splits_k) return "_split";
  return kernel.cluster > 1 ? "_pair" : "";
}

bool can_store_by_tma(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  return spec.output != DType::fp32 && !spec.accumulate && spec.preactivation == DType::none &&
         spec.out_storage == Storage::row_major && problem.columns() % kVectorLength == 0;
}

// The more of a tile the slices hold, the less of its store the consumers wait for. Tall slices take fewer
// barriers, but there must be two: one is filled while the other drains.
void add_staging(wgmma::Tactic& kernel, const GemmSpec& spec, int shared_limit) {
  for (const int slice_tokens : {32, 16}) {
    kernel.slice_tokens = slice_tokens;
    for (kernel.slices = std::max(2, ceil_div(kernel.max_tokens, slice_tokens)); kernel.slices >= 2;
         --kernel.slices) {
      if (wgmma::shared_plan(spec, kernel).bytes <= shared_limit) return;
    }
  }
  kernel.slice_tokens = kernel.slices = 0;
}

// See flipped.cuh, which takes one scale for a block of weights and finds gates and ups in different blocks.
bool gains_by_flipping(const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  const bool whole_blocks = spec.form.square_blocks && !splits_strips(problem, operand_tile::kBlockRows);
  return spec.x_scales == ScaleSpan::block && !operand_tile::gates_alternate(spec) &&
         (whole_blocks || !operand_tile::has_strip_scales(spec));
}

// With few tokens a thread has fewer sums than weights in a stage, and the registers for a second set of
// them.
bool gains_by_scaling_sums(const wgmma::Tactic& kernel, const GemmProblem& problem) {
  const GemmSpec& spec = problem.spec;
  return kernel.max_tokens <= 64 && packed::can_scale_sums(spec.unit()) &&
         spec.form.group == packed::kDepth && !problem.batch_invariant;
}

Tactic fit(wgmma::Tactic kernel, const GemmProblem& problem, const DeviceProfile& device) {
  const int limit = device.shared_limit(kernel.blocks_per_sm);
  const bool staged = can_store_by_tma(problem);
  kernel.flipped = staged && kernel.max_tokens == operand_tile::kPanelRows && gains_by_flipping(problem);
  kernel.scales_sums = gains_by_scaling_sums(kernel, problem);
  if (problem.spec.codes != DType::none) {
    // The ring leaves room for the least staging. Requantizing needs no more: it leaves nothing in flight.
    kernel.slices = staged ? 2 : 0;
    kernel.slice_tokens = !staged ? 0 : problem.spec.requantizes && !kernel.flipped ? 32 : 16;
    while (kernel.stages > 2 && wgmma::shared_plan(problem.spec, kernel).bytes > limit) --kernel.stages;
  }
  if (staged && !problem.spec.requantizes && !kernel.flipped) add_staging(kernel, problem.spec, limit);
  return {.kernel = kernel,
          .report = {.name = name_of("wgmma", kernel.weight_rows(), kernel.max_tokens) + suffix_of(kernel),
                     .family = "wgmma",
                     .shared_bytes = wgmma::shared_plan(problem.spec, kernel).bytes,
                     .refused = why_not(kernel, problem, device),
                     .blocks_per_sm = kernel.blocks_per_sm},
          .tile = wgmma::tile_shape(problem.spec, kernel),
          .threads = kernel.threads(),
          .cluster = kernel.cluster,
          .k_parts = kernel.k_parts(),
          .row_sum_parts = ceil_div(problem.n, operand_tile::kPanelRows)};
}

// A second block on the SM works while the first drains its ring and stores, so it comes before a deep ring.
// Without cp.async a third stage would hold nothing.
Tactic fit(mma::Tactic kernel, const GemmProblem& problem, const DeviceProfile& device) {
  constexpr int kFewestStages = 2;
  kernel.ragged = problem.k % kVectorLength != 0 ||
                  (problem.spec.w_storage == Storage::column_major && problem.n % kVectorLength != 0);
  const auto stages_that_fit = [&] {
    return device.shared_limit(kernel.blocks_per_sm) / mma::shared_plan(problem.spec, kernel).stage_bytes;
  };
  while (kernel.blocks_per_sm > 1 && stages_that_fit() < kFewestStages) --kernel.blocks_per_sm;

  kernel.stages =
      device.has_async_copy() ? std::clamp(stages_that_fit(), kFewestStages, kernel.stages) : kFewestStages;
  return {.kernel = kernel,
          .report = {.name = name_of("mma", kernel.weight_rows(), kernel.max_tokens),
                     .family = "mma",
                     .shared_bytes = mma::shared_plan(problem.spec, kernel).bytes,
                     .refused = why_not(kernel, problem, device),
                     .blocks_per_sm = kernel.blocks_per_sm},
          .tile = mma::tile_shape(problem.spec, kernel),
          .threads = kernel.threads(),
          .cluster = 1,
          .row_sum_parts = ceil_div(problem.n, kernel.weight_rows()) * kernel.row_warps};
}

Tactic fit(const simt::Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device) {
  return {.kernel = kernel,
          .report = {.name = name_of("simt", simt::kWeightRows, kernel.max_tokens),
                     .family = "simt",
                     .shared_bytes = simt::shared_bytes(kernel),
                     .refused = why_not(kernel, problem, device),
                     .blocks_per_sm = kernel.blocks_per_sm},
          .tile = simt::tile_shape(problem.spec, kernel),
          .threads = simt::kThreads,
          .cluster = 1,
          .row_sum_parts = ceil_div(problem.n, simt::kWeightRows)};
}

// The checks that every family faces, and then its price.
Tactic place(Tactic tactic, const GemmProblem& problem, const DeviceProfile& device) {
  TacticReport& report = tactic.report;
  // Blocks are dealt to empty SMs first, so only their number can keep SMs free.
  tactic.resident_blocks =
      is_capped(problem.max_sms, device) ? problem.max_sms : device.sms * report.blocks_per_sm;
  // Clusters that split K cannot draw tiles, and how many are resident depends on how a card's SMs are
  // grouped. So each tile gets its own, and the GPU deals them out.
  constexpr int kLongestGrid = 1 << 16;
  tactic.most_blocks =
      tactic.k_parts > 1 && !is_capped(problem.max_sms, device) ? kLongestGrid : tactic.resident_blocks;
  const int limit = device.shared_limit(report.blocks_per_sm);
  if (tactic.refused()) return tactic;
  if (report.shared_bytes > limit) {
    report.refused =
        concat("needs ", report.shared_bytes, " bytes of shared memory; ", device.name, " gives it ", limit);
  } else if (tactic.resident_blocks < tactic.cluster) {
    report.refused = concat("needs ", tactic.cluster, " SMs");
  } else {
    report.estimated_seconds = estimate(problem, tactic, device).seconds;
  }
  return tactic;
}

// For a batch-invariant problem all tactics of a family add in the same order, whatever a row's place in its
// tile. Families need not. So the first that can run serves every number of rows.
void keep_one_family(std::vector<Tactic>& tactics) {
  std::string family;
  for (Tactic& tactic : tactics) {
    if (tactic.refused()) continue;
    if (family.empty()) family = tactic.report.family;
    if (tactic.report.family != family)
      tactic.report.refused = concat("is not batch-invariant beside ", family);
  }
}

}  // namespace

std::vector<Tactic> list_tactics(const GemmProblem& problem, const DeviceProfile& device) {
  std::vector<Tactic> tactics;
  const auto add = [&](const auto& family) {
    for (const auto& kernel : family) tactics.push_back(place(fit(kernel, problem, device), problem, device));
  };
  if (problem.spec.codes == DType::none) {
    add(kWgmmaTactics);
    add(kMmaTactics);
  } else if (problem.spec.form.is_fp8()) {
    add(kFp8WgmmaTactics);
    add(kFp8MmaTactics);
  } else {
    add(kPackedWgmmaTactics);
    add(kPackedMmaTactics);
  }
  add(kSimtTactics);
  if (problem.batch_invariant) keep_one_family(tactics);
  return tactics;
}

int grid_blocks(const Tactic& tactic, i32 rows, i32 groups, i32 columns) {
  const i64 most_row_tiles = i64{std::min(groups, rows)} + rows / tactic.tile.max_rows;
  const i64 most_tiles = most_row_tiles * ceil_div(columns, tactic.tile.columns);
  return static_cast<int>(std::clamp<i64>(most_tiles, 1, tactic.most_blocks / tactic.cluster)) *
         tactic.cluster;
}

}  // namespace moiety
