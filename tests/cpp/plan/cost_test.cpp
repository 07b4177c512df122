// The cost model follows the device's profile, for GEMMs and wgrads alike.
#include <gtest/gtest.h>

#include "src/plan/planner.h"
#include "src/plan/profiles.h"
#include "src/plan/wgrad.h"

namespace moiety {
namespace {

constexpr GemmSpec kGemm{.input = DType::bf16, .output = DType::bf16};
constexpr WgradSpec kWgrad{DType::bf16, DType::bf16};

// For each tactic that can run: its time on an H100 with `rate` halved, over its time on an H100.
template <class Problem, class Rate>
std::vector<double> slowdowns(const Problem& problem, Rate DeviceProfile::*rate) {
  DeviceProfile slower = named_profile("H100");
  slower.*rate /= 2;
  const auto before = list_tactics(problem, named_profile("H100")), after = list_tactics(problem, slower);
  std::vector<double> ratios;
  for (size_t i = 0; i < before.size(); ++i) {
    if (!before[i].refused() && before[i].report.family != "simt")
      ratios.push_back(after[i].report.estimated_seconds / before[i].report.estimated_seconds);
  }
  return ratios;
}

template <class Problem>
void expect_to_be_bound_by_the_sms(const Problem& problem) {
  EXPECT_GT(std::ranges::min(slowdowns(problem, &DeviceProfile::clock_hz)), 1.9);
  EXPECT_GT(std::ranges::min(slowdowns(problem, &DeviceProfile::sms)), 1.9);
  EXPECT_GT(std::ranges::max(slowdowns(problem, &DeviceProfile::mma_macs_per_cycle)), 1.7);
  EXPECT_GT(std::ranges::max(slowdowns(problem, &DeviceProfile::l2_bytes_per_cycle)), 1.2);
  EXPECT_LT(std::ranges::max(slowdowns(problem, &DeviceProfile::memory_bytes_per_second)), 1.1);
}

TEST(Cost, OfManyRowsFollowsTheSms) {
  expect_to_be_bound_by_the_sms(GemmProblem{kGemm, 65536, 8, 4096, 4096});
  expect_to_be_bound_by_the_sms(WgradProblem{kWgrad, 65536, 8, 4096, 4096});
}

TEST(Cost, OfFewRowsFollowsTheMemory) {
  constexpr auto kMemory = &DeviceProfile::memory_bytes_per_second;
  EXPECT_GT(std::ranges::max(slowdowns(GemmProblem{kGemm, 128, 64, 4096, 4096}, kMemory)), 1.8);
  EXPECT_GT(std::ranges::max(slowdowns(WgradProblem{kWgrad, 128, 64, 4096, 4096}, kMemory)), 1.8);
}

GemmProblem of_int4(i32 groups, i32 rows_each, i32 n = 4096, i32 k = 3072) {
  GemmSpec spec = kGemm;
  spec.x_storage = spec.w_storage = spec.out_storage = Storage::row_major;
  spec.codes = DType::int4x2;
  spec.form = {.arrangement = Arrangement::packed, .scales = DType::bf16, .group = 128};
  return {spec, groups * rows_each, groups, n, k};
}

i32 tile_rows(const GemmProblem& problem) {
  return choose_tactic(problem, named_profile("H100"), "").tactic.tile.max_rows;
}

TEST(Cost, DecodesAGroupsWeightsAsFewTimesAsItCan) {
  EXPECT_EQ(tile_rows(of_int4(96, 3)), 32);
  EXPECT_EQ(tile_rows(of_int4(96, 30)), 64);
  EXPECT_EQ(tile_rows(of_int4(96, 140)), 160);
  EXPECT_GE(tile_rows(of_int4(8, 200)), 128);  // though that leaves only two waves of tiles
}

TEST(Cost, KeepsTheStagesOfManyShortGroupsBesideOneTallSharedExpert) {
  EXPECT_EQ(tile_rows(of_int4(512, 20, 1024, 2048).joined_by(of_int4(1, 1024, 1024, 2048))), 64);
}

TEST(Cost, GivesAWgradPairsUnlessTheirSecondBlocksOftenHaveNothing) {
  const auto chosen = [](i32 n) {
    return WgradPlan({kWgrad, 131072, 128, n, 2048}, named_profile("H100"), {}).choice().tactic.report.name;
  };
  for (const i32 n : {768, 1408, 2048, 2880}) EXPECT_EQ(chosen(n), "wgmma_128x256_pair") << n;
  for (const i32 n : {128, 384, 640}) EXPECT_EQ(chosen(n), "wgmma_128x256") << n;
}

TEST(Cost, IsKnownForEveryWgradThatCanRunAndChoosesTheLeast) {
  for (const DeviceProfile& card : named_profiles()) {
    const DeviceProfile enabled = with_families(card, "all");
    for (const i32 rows : {0, 1, 4096, 1 << 24}) {
      for (const auto& [groups, n] : {std::pair(0, 64), {1, 0}, {1, 8}, {4096, 1000}}) {
        const WgradPlan plan({kWgrad, rows, groups, n, 512}, enabled, {});
        for (const TacticReport& other : plan.choice().alternatives) {
          if (!other.refused.empty()) continue;
          EXPECT_GT(other.estimated_seconds, 0) << card.name << other.name;
          EXPECT_LE(plan.choice().tactic.report.estimated_seconds, other.estimated_seconds);
        }
      }
    }
  }
}

}  // namespace
}  // namespace moiety
