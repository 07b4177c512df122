#include "src/plan/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace moiety {
namespace {

// The model takes a launch as a race between memory and the SMs, and a tile's step of K as a race between the
// arithmetic and its feed from L2. The constants are properties of the hardware and the kernels, measured on
// an H100; none depends on a problem's shape.
constexpr double kSustainedClock = 0.85;      // of the boost clock, under the power limit
constexpr double kSustainedBandwidth = 0.95;  // of the memory's peak
constexpr double kFeedBytesPerCycle = 50;     // from L2 into one SM, when all SMs draw
constexpr double kLaunchSeconds = 5e-6;
constexpr double kClusterSeconds = 1e-6;
constexpr double kIdleTiles = 0.7;  // for how many tile times the average SM has finished before the last
// A cluster that splits K lies within one group of SMs, so its blocks share SMs long before the card is full.
constexpr double kSplitShareOfSms = 0.5;
constexpr double kSplitCycles = 3000;  // to start one of its blocks, and to add up the parts

// Offsets are on the device, so group sizes are guessed: popularity varies by this share of the mean, on top
// of chance. They are sampled at these normal quantiles.
constexpr double kPopularitySpread = 0.4;
constexpr std::array kQuantiles = {-1.65, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.65};

// Two activities that overlap imperfectly: a little more than the longer, most so when they are level.
double overlapped(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

// What one block of a tactic can do, with an SM to itself.
struct Pace {
  double weight_rows;
  double macs_per_cycle;
  double fewest_tokens;  // a narrower tile takes as long as one this wide
  double gap_cycles;     // lost in each step
  double store_cycles;   // for each token of a tile
  double memory_stall;   // the share of memory time lost for want of loads in flight
};

// FP8 takes half the time, so a step of it is like a 16-bit one.
double speed_of(const GemmSpec& spec) { return is_fp8(spec.input) ? 2 : 1; }

Pace pace_of(const wgmma::Tactic& kernel, const GemmSpec& spec, const DeviceProfile& /*device*/) {
  const double spare_stages = std::max(kernel.stages * kernel.blocks_per_sm - 2.0, 0.5);
  const bool alone = kernel.consumers * kernel.blocks_per_sm == 1;
  const double promotion = operand_tile::promotes(spec) ? (alone ? 300 : 150) : 0;
  return {.weight_rows = 1.0 * kernel.weight_rows(),
          .macs_per_cycle = 2048 * speed_of(spec),
          // Below it, reading the weights from shared memory takes longer, or decoding them does.
          .fewest_tokens = kernel.flipped || (spec.form.is_packed() && !kernel.scales_sums) ? 64.0 : 48.0,
          // A second consumer fills most of the gap.
          .gap_cycles = promotion + (alone ? 240 : 30 * kernel.consumers),
          .store_cycles = 4.5 * kernel.consumers,
          .memory_stall = 0.05 / (spare_stages * spare_stages)};
}

Pace pace_of(const mma::Tactic& kernel, const GemmSpec& spec, const DeviceProfile& device) {
  return {.weight_rows = 1.0 * kernel.weight_rows(),
          .macs_per_cycle = 0.8 * device.mma_macs_per_cycle * (device.has_wgmma() ? 1 : speed_of(spec)),
          .fewest_tokens = spec.form.is_packed() ? 48.0 : 1.0 * kTokenStep * kernel.token_warps,
          .gap_cycles = spec.codes != DType::none ? 500.0 : 250.0,
          .store_cycles = 15.0 * kernel.panels,
          .memory_stall = 0.06};
}

Pace pace_of(const simt::Tactic& kernel, const GemmSpec& spec, const DeviceProfile& /*device*/) {
  return {.weight_rows = simt::kWeightRows,
          .macs_per_cycle = 64,
          .fewest_tokens = 1.0 * kernel.max_tokens,
          .gap_cycles = spec.codes != DType::none ? 30000.0 : 1500.0,  // elements are loaded one by one
          .store_cycles = 16,
          .memory_stall = 0.5};
}

}  // namespace

Estimate estimate(const GemmProblem& problem, const Tactic& tactic, const DeviceProfile& device) {
  if (problem.rows == 0 || problem.groups == 0 || problem.n == 0) return {kLaunchSeconds, 0};
  const Pace pace =
      std::visit([&](const auto& kernel) { return pace_of(kernel, problem.spec, device); }, tactic.kernel);
  const double rows = problem.rows;
  const GemmSpec& spec = problem.spec;
  const double depth = operand_tile::stage_depth(spec);
  const double x_bytes = bytes_of(spec.input);
  const double w_bytes = spec.form.is_packed() ? 1.0 * spec.unit().bytes() / (packed::kRows * packed::kDepth)
                                               : bytes_of(spec.weights());
  const double groups = problem.groups * -std::expm1(-rows / problem.groups);  // those with any rows
  const double mean = rows / groups;
  const double spread = std::hypot(kPopularitySpread * mean, std::sqrt(std::max(mean - 1, 0.0)));
  const double column_tiles = ceil_div(problem.columns(), tactic.tile.columns);
  const double steps = std::ceil(problem.k / depth / tactic.k_parts);
  const bool splits = tactic.k_parts > 1;
  const int token_parts = splits ? 1 : tactic.cluster;

  double tiles = 0;
  double cycles = 0;
  for (const double quantile : kQuantiles) {
    const double size =
        tactic.tile.step * std::ceil(std::max(1.0, mean + quantile * spread) / tactic.tile.step);
    const double parts = std::ceil(size / tactic.tile.max_rows);
    const double tokens = std::max<double>(size / parts / token_parts, kTokenStep);
    const double macs = problem.n / column_tiles * std::max(tokens, pace.fewest_tokens) * depth;
    const double fed_bytes = (pace.weight_rows / token_parts * w_bytes + tokens * x_bytes) * depth;
    const double step =
        overlapped(macs / pace.macs_per_cycle + pace.gap_cycles, fed_bytes / kFeedBytesPerCycle);
    const double count = parts * column_tiles * groups / kQuantiles.size();
    tiles += count;
    cycles += count * (steps * step + tokens * pace.store_cycles + (splits ? kSplitCycles : 0));
  }

  const double sms = std::min(tactic.resident_blocks, device.sms) * (splits ? kSplitShareOfSms : 1);
  const double waves = tiles * tactic.cluster / sms;
  const double sm_seconds =
      cycles / tiles * std::max(waves + kIdleTiles, 1.0) / (kSustainedClock * device.clock_hz);
  const double bytes = problem.k * (w_bytes * groups * problem.n + x_bytes * rows) +
                       rows * problem.columns() * bytes_of(problem.spec.output);
  const double memory_seconds =
      bytes * (1 + pace.memory_stall) / (kSustainedBandwidth * device.memory_bytes_per_second);
  return {
      kLaunchSeconds + (tactic.cluster > 1 ? kClusterSeconds : 0) + overlapped(sm_seconds, memory_seconds),
      waves * sms / tactic.resident_blocks};
}

}  // namespace moiety
