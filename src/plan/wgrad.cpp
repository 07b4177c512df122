#include "src/plan/wgrad.h"

#include <algorithm>

#include "src/plan/named.h"
#include "src/plan/refusals.h"

namespace moiety {
namespace {

using namespace wgrad;

constexpr int kVectorLength = 8;
// A tile of the longest segment takes at most this part of a block's fair share of the work. Since the
// longest come first, the blocks then finish close together.
constexpr i64 kSegmentsPerShare = 2;
// A shorter one would take longer to store and add than to multiply.
constexpr i32 kShortestCut = 1024;

// The extents along `a` and along `b`.
std::pair<i32, i32> extents_of(const WgradProblem& problem) {
  return swaps(problem.spec) ? std::pair(problem.k, problem.n) : std::pair(problem.n, problem.k);
}

std::string why_not_tensor_cores(const WgradSpec& spec, const DeviceProfile& device) {
  if (std::string reason = why_no_mma(spec.input, device); !reason.empty()) return reason;
  if (spec.input == DType::fp32) return "needs bfloat16 or float16 inputs";
  if (spec.dy_storage != Storage::row_major || spec.x_storage != Storage::row_major)
    return "needs contiguous rows of dy and x on 16-byte boundaries";
  return {};
}

std::string why_not_wgmma(const WgradProblem& problem, const DeviceProfile& device) {
  constexpr i32 kMostExtent = WgmmaTactic::kTileM * 0xfff0;  // a task has 16 bits for each of its places
  if (std::string reason = why_no_wgmma(device); !reason.empty()) return reason;
  const auto [m, n] = extents_of(problem);
  if (m % kVectorLength != 0)
    return concat("needs rows of ", swaps(problem.spec) ? "x" : "dy", " that are a multiple of 16 bytes");
  if (std::max(m, n) > kMostExtent) return concat("takes at most ", kMostExtent, " columns");
  return why_not_tensor_cores(problem.spec, device);
}

bool can_store_by_tma(const WgradProblem& problem) {
  const WgradSpec& spec = problem.spec;
  const i32 line = spec.out_storage == Storage::column_major ? problem.n : problem.k;
  return spec.output != DType::fp32 && !spec.accumulate && spec.out_storage != Storage::strided &&
         line % kVectorLength == 0;
}

template <class Kernel>
WgradTactic place(Kernel kernel, const char* family, int cluster, int blocks_per_sm, std::string refused,
                  const WgradProblem& problem, const DeviceProfile& device) {
  const auto [m, n] = extents_of(problem);
  const int blocks = is_capped(problem.max_sms, device) ? problem.max_sms : device.sms * blocks_per_sm;
  if (refused.empty() && blocks < cluster) refused = concat("needs ", cluster, " SMs");
  return {
      .kernel = kernel,
      .report = {.name = concat(family, "_", Kernel::kTileM, "x", Kernel::kTileN, cluster > 1 ? "_pair" : ""),
                 .family = family,
                 .shared_bytes = kernel.shared_bytes(),
                 .refused = std::move(refused),
                 .blocks_per_sm = blocks_per_sm},
      .threads = Kernel::kThreads,
      .cluster = cluster,
      .tiles = ceil_div<i64>(m, Kernel::kTileM * cluster) * ceil_div<i64>(n, Kernel::kTileN),
      .clusters = blocks / cluster};
}

}  // namespace

std::vector<WgradTactic> list_wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device) {
  std::vector<WgradTactic> tactics;
  for (const int cluster : {2, 1}) {
    const WgmmaTactic kernel{.stages = 4, .cluster = cluster, .slices = can_store_by_tma(problem) ? 2 : 0};
    tactics.push_back(place(kernel, "wgmma", cluster, 1, why_not_wgmma(problem, device), problem, device));
  }
  // A pair reads a third less through L2. It gains about a tenth, unless its second block often has nothing.
  constexpr double kPairGain = 1.1;
  if (2.0 * static_cast<double>(tactics[0].tiles) > kPairGain * static_cast<double>(tactics[1].tiles))
    std::swap(tactics[0], tactics[1]);

  constexpr int kMostStages = 4;  // without cp.async a third would hold nothing
  const int stages =
      std::min(device.shared_limit(MmaTactic::kBlocksPerSm) / MmaTactic::kStageBytes, kMostStages);
  const MmaTactic mma{.stages = device.has_async_copy() ? stages : 2};
  tactics.push_back(place(mma, "mma", 1, MmaTactic::kBlocksPerSm, why_not_tensor_cores(problem.spec, device),
                          problem, device));
  tactics.push_back(place(SimtTactic{}, "simt", 1, SimtTactic::kBlocksPerSm, {}, problem, device));
  return tactics;
}

WgradPlan::WgradPlan(const WgradProblem& problem, const DeviceProfile& device, std::string_view name)
    : problem_(problem), most_blocks_(is_capped(problem.max_sms, device) ? problem.max_sms : 8 * device.sms) {
  const std::vector<WgradTactic> tactics = list_wgrad_tactics(problem, device);
  const auto can_run = [](const WgradTactic& tactic) { return tactic.report.refused.empty(); };
  tactic_ = name.empty() ? *std::ranges::find_if(tactics, can_run) : named_tactic(tactics, name);
  for (const WgradTactic& tactic : tactics) alternatives_.push_back(tactic.report);
  if (tactic_.tiles >
      kMaxExtent / std::max(problem.groups + most_partials(), 1))  // tasks are counted in 32 bits
    fail(MOIETY_BAD_VALUE, "out has shape [", problem.groups, ", ", problem.n, ", ", problem.k,
         "]; expected one that fits in memory, of at most ", kMaxExtent, " tiles");
}

i32 WgradPlan::longest_segment(i32 rows) const {
  const i64 cuts = kSegmentsPerShare * tactic_.clusters;
  return static_cast<i32>(std::max<i64>(ceil_div(rows * std::min(tactic_.tiles, cuts), cuts), kShortestCut));
}

// A group that is cut has segments over half the longest.
i32 WgradPlan::most_partials() const {
  if (!may_split(problem_.rows) || tactic_.tiles == 0) return 0;
  return static_cast<i32>(std::min<i64>(2 * kSegmentsPerShare * tactic_.clusters / tactic_.tiles,
                                        2 * i64{problem_.rows} / kShortestCut));
}

WgradScratch WgradPlan::scratch() const {
  const size_t partials = most_partials();
  const size_t segment_bytes = (problem_.groups + partials) * sizeof(Segment);
  WgradScratch scratch{.unordered = sizeof(Counts)};
  scratch.segments = scratch.unordered + segment_bytes;
  scratch.splits = scratch.segments + segment_bytes;
  scratch.partials = round_up<size_t>(scratch.splits + partials * sizeof(Split), kCacheLineBytes);
  scratch.bytes = scratch.partials + partials * problem_.n * problem_.k * sizeof(float);
  return scratch;
}

LaunchShape WgradPlan::segments_shape() const {
  return {1, kSegmentThreads, in_whole_vectors(segment_shared_bytes(problem_.groups + most_partials()))};
}

LaunchShape WgradPlan::main_shape() const {
  const i64 tasks = tactic_.tiles * (problem_.groups + most_partials());
  return {std::min<i64>(tasks, tactic_.clusters) * tactic_.cluster, tactic_.threads,
          tactic_.report.shared_bytes, tactic_.cluster};
}

LaunchShape WgradPlan::sum_shape() const {
  return {std::min<i64>(ceil_div<i64>(i64{problem_.n} * problem_.k, kSumThreads), most_blocks_), kSumThreads};
}

}  // namespace moiety
