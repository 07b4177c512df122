// A launch is a race between memory and the SMs, and each step of a tile is a race between its arithmetic and
// its feed from L2. The rates come from the device's profile, and what a block makes of them from its
// tactic's Pace.
#include "src/plan/cost.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/common/tiles/operand_tile.h"

namespace moiety {
namespace {

// These were measured on an H100. None depends on a problem's shape.
constexpr double kSustainedClock = 0.85;      // of the boost clock, under the power limit
constexpr double kSustainedBandwidth = 0.95;  // of the memory's peak
constexpr double kSustainedFeed = 50.0 / 64;  // of L2's peak
// A cluster that splits K lies within one group of SMs, so its blocks share SMs long before the card is full.
constexpr double kSplitShareOfSms = 0.5;
constexpr double kSplitCycles = 3000;  // to start one of its blocks, and to add up the parts
// Latencies outside the SMs, which do not follow their clock.
constexpr double kLaunchSeconds = 5e-6;
constexpr double kClusterSeconds = 1e-6;

// Offsets are on the device, so group sizes are guessed: popularity varies by this share of the mean, on top
// of chance. They are sampled at these normal quantiles.
constexpr double kPopularitySpread = 0.4;
constexpr std::array kQuantiles = {-1.65, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.65};

struct GuessedGroups {
  GuessedGroups(double rows, double groups)
      : count(groups_with_rows(rows, groups)),
        mean(rows / count),
        spread(std::hypot(kPopularitySpread * mean, std::sqrt(std::max(mean - 1, 0.0)))) {}

  double rows_at(double quantile) const { return std::max(1.0, mean + quantile * spread); }

  double count;  // of those with any rows
  double mean, spread;
};

// What a launch has to do.
struct Effort {
  double tiles = 0;
  double cycles = 0;  // of all the tiles, one after another
  double bytes = 0;   // to and from memory

  void add_tiles(double count, double cycles_each) {
    tiles += count;
    cycles += count * cycles_each;
  }
};

// Two activities that overlap imperfectly: a little more than the longer, most so when they are level.
double overlapped(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

double step_cycles(double macs, double fed_bytes, const Pace& pace, const DeviceProfile& device) {
  return overlapped(macs / pace.macs_per_cycle + pace.gap_cycles,
                    fed_bytes / (kSustainedFeed * device.l2_bytes_per_cycle));
}

// Each SM takes `waves` tiles on average.
double seconds_for(const Effort& work, double waves, const Pace& pace, const DeviceProfile& device) {
  const double sm_seconds = work.cycles / work.tiles * std::max(waves + pace.idle_tiles, pace.least_waves) /
                            (kSustainedClock * device.clock_hz);
  const double memory_seconds =
      work.bytes * (1 + pace.memory_stall) / (kSustainedBandwidth * device.memory_bytes_per_second);
  return overlapped(sm_seconds, memory_seconds);
}

void add_work(Effort& work, const GemmProblem& problem, const GemmTactic& tactic,
              const DeviceProfile& device) {
  const Pace& pace = tactic.pace;
  const double rows = problem.likely_rows();
  const GemmSpec& spec = problem.spec;
  const double depth = operand_tile::stage_depth(spec);
  const double x_bytes = is_paired(spec.input) ? 0.5 : bytes_of(spec.input);
  const double w_bytes = spec.form.is_packed() ? 1.0 * spec.unit().bytes() / (packed::kRows * packed::kDepth)
                                               : bytes_of(spec.weights());
  const GuessedGroups groups(rows, problem.groups);
  const double column_tiles = ceil_div(problem.columns(), tactic.tile.columns);
  const double steps = std::ceil(problem.k / depth / tactic.k_parts);
  const bool splits = tactic.k_parts > 1;
  const double token_parts = splits ? 1 : tactic.cluster;

  work.bytes += problem.k * (w_bytes * groups.count * problem.n + x_bytes * rows) +
                rows * problem.columns() * bytes_of(spec.output);
  for (const double quantile : kQuantiles) {
    const double size = tactic.tile.step * std::ceil(groups.rows_at(quantile) / tactic.tile.step);
    const double parts = std::ceil(size / tactic.tile.max_rows);
    const double tokens = std::max<double>(size / parts / token_parts, kTokenStep);
    const double macs = problem.n / column_tiles * std::max<double>(tokens, tactic.fewest_tokens) * depth;
    const double fed_bytes = (tactic.weight_rows / token_parts * w_bytes + tokens * x_bytes) * depth;
    work.add_tiles(parts * column_tiles * groups.count / kQuantiles.size(),
                   steps * step_cycles(macs, fed_bytes, pace, device) + tokens * pace.store_cycles +
                       (splits ? kSplitCycles : 0));
  }
}

}  // namespace

double groups_with_rows(double rows, double groups) { return groups * -std::expm1(-rows / groups); }

Estimate estimate(const GemmProblem& problem, const GemmTactic& tactic, const DeviceProfile& device) {
  if (problem.rows == 0 || problem.groups == 0 || problem.n == 0) return {kLaunchSeconds, 0};
  const Pace& pace = tactic.pace;
  Effort work;
  add_work(work, problem, tactic, device);
  if (problem.spec.joins_shared) add_work(work, problem.shared_part(), tactic, device);

  const double sms =
      std::min(tactic.resident_blocks, device.sms) * (tactic.k_parts > 1 ? kSplitShareOfSms : 1);
  const double waves = work.tiles * tactic.cluster / sms;
  return {
      kLaunchSeconds + (tactic.cluster > 1 ? kClusterSeconds : 0) + seconds_for(work, waves, pace, device),
      waves * sms / tactic.resident_blocks};
}

double estimate_products(double macs, const Pace& pace, const DeviceProfile& device) {
  return macs / (pace.macs_per_cycle * device.sms * kSustainedClock * device.clock_hz);
}

// Reading and writing in turn costs memory about a tenth of its rate.
double estimate_pass(double bytes, const DeviceProfile& device) {
  constexpr double kMixedBandwidth = 0.9;
  return kLaunchSeconds + bytes / (kMixedBandwidth * kSustainedBandwidth * device.memory_bytes_per_second);
}

// The main launch starts under the one that orders the groups, so its clusters cost no more to start.
Estimate estimate(const WgradProblem& problem, const WgradTactic& tactic, i32 longest,
                  const DeviceProfile& device) {
  constexpr double kLaunches = 2;
  if (problem.groups == 0 || tactic.tiles == 0) return {kLaunchSeconds, 0};
  const Pace& pace = tactic.pace;
  const WgradSpec& spec = problem.spec;
  const double rows = std::max(problem.rows, 1);
  const auto tiles = static_cast<double>(tactic.tiles);
  const double outputs = 1.0 * problem.n * problem.k;  // of one group
  const GuessedGroups groups(rows, problem.groups);
  const double macs = 1.0 * tactic.tile_m * tactic.tile_n * tactic.depth;
  // Sharing b gains nothing if only one block of a cluster has work.
  const double sharers = std::min(tactic.cluster, ceil_div(extents_of(problem).first, tactic.tile_m));
  const double fed_bytes = (tactic.tile_m + tactic.tile_n / sharers) * tactic.depth * bytes_of(spec.input);
  const double step = step_cycles(macs, fed_bytes, pace, device);
  const double store = tactic.tile_m * pace.store_cycles;

  Effort work{.bytes = rows * (1.0 * problem.n + problem.k) * bytes_of(spec.input) +
                       problem.groups * outputs * bytes_of(spec.output) * (spec.accumulate ? 2 : 1)};
  work.add_tiles((problem.groups - groups.count) * tiles, store);  // an empty group's are zeros
  for (const double quantile : kQuantiles) {
    const double size = groups.rows_at(quantile);
    const double parts = std::ceil(size / longest);
    const double segments = parts * groups.count / kQuantiles.size();
    work.add_tiles(segments * tiles, std::ceil(size / parts / tactic.depth) * step + store);
    if (parts > 1) work.bytes += 2 * segments * outputs * sizeof(float);  // partial sums, out and back
  }

  const double waves = work.tiles * tactic.cluster / std::min(tactic.clusters * tactic.cluster, device.sms);
  return {kLaunches * kLaunchSeconds + seconds_for(work, waves, pace, device), work.tiles / tactic.clusters};
}

}  // namespace moiety
