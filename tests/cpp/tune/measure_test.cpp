// Which tactic wins a contest, and which are left out of it.
#include "src/tune/measure.h"

#include <cmath>

#include "src/support/error.h"
#include "tests/cpp/tune/fixture.h"

namespace moiety::tune {
namespace {

class Contests : public testing::Test {
 protected:
  std::string winner() {
    FakeBench bench(script);
    result = measure("key", problem, card(), bench);
    return result.winner;
  }
  const Trial& trial(const std::string& tactic) const {
    return *std::ranges::find(result.trials, tactic, &Trial::tactic);
  }

  GemmProblem problem = up_gemm();
  std::string usual = default_for(problem);
  std::string rival = rival_for(problem);
  Script script;
  Measurement result;
};

TEST_F(Contests, KeepTheDefaultUnlessAnotherWinsByMoreThanTheNoise) {
  script.takes(rival, 0.995);
  EXPECT_EQ(winner(), usual);
  script.takes(rival, 0.98);
  EXPECT_EQ(winner(), rival);
  EXPECT_EQ(result.default_tactic, usual);
}

TEST_F(Contests, AreNotDecidedByOneLaunch) {
  script.seconds[rival] = [](int draw) { return draw == 0 ? 500e-6 : 9e-6; };
  EXPECT_EQ(winner(), rival);
  script.seconds[rival] = [](int draw) { return draw == 0 ? 1e-6 : 11e-6; };
  EXPECT_EQ(winner(), usual);
}

TEST_F(Contests, DropASlowTacticAfterOneLaunch) {
  script.takes(rival, 1000);
  EXPECT_EQ(winner(), usual);
  EXPECT_EQ(trial(rival).seconds.size(), 1);
  EXPECT_EQ(trial(usual).seconds.size(), kDraws);
}

TEST_F(Contests, HaveFewRoundsWhenLaunchesAreLong) {
  for (const GemmTactic& tactic : list_tactics(problem, card())) script.takes(tactic.report.name, 10000);
  winner();
  EXPECT_EQ(trial(usual).seconds.size(), 5);
}

TEST_F(Contests, CompileEverythingBeforeRunningAnything) {
  std::vector<std::string> calls;
  script.before = [&](std::string_view call, const std::string&) { calls.emplace_back(call); };
  winner();
  calls.erase(std::unique(calls.begin(), calls.end()), calls.end());
  EXPECT_EQ(calls, (std::vector<std::string>{"set_up", "start_compiling", "sample_output", "seconds"}));
}

TEST_F(Contests, LeaveOutWhatIsRefusedOrHopeless) {
  std::vector<std::string> tried;
  script.before = [&](std::string_view call, const std::string& tactic) {
    if (call == "start_compiling") tried.push_back(tactic);
  };
  const auto is_simt = [](const std::string& tactic) { return tactic.starts_with("simt"); };
  problem = {.spec = problem.spec, .rows = 16384, .groups = 8, .n = 28672, .k = 4096};
  winner();
  EXPECT_GT(tried.size(), 1);
  EXPECT_TRUE(std::ranges::none_of(tried, is_simt));

  tried.clear();
  problem.spec.w_storage = Storage::strided;
  winner();
  EXPECT_TRUE(std::ranges::all_of(tried, is_simt));
  EXPECT_NE(trial(usual).skipped, "");
}

TEST_F(Contests, SkipATacticThatFailsAtAnyStageWithOneLine) {
  script.takes(rival, 0.5);
  for (const std::string_view stage : {"start_compiling", "sample_output", "seconds"}) {
    script.before = [&](std::string_view call, const std::string& tactic) {
      if (call == stage && tactic == rival) fail(MOIETY_FAILED, "it broke\nand here is a long log");
    };
    const std::string log = log_of([&] { EXPECT_EQ(winner(), usual); });
    EXPECT_TRUE(is_one_warning(log, rival + ": it broke\n"));
    EXPECT_EQ(trial(rival).failed, "it broke");
  }
}

TEST_F(Contests, AllowRoundingButNoWrongOrMissingOutput) {
  script.takes(rival, 0.5);
  script.outputs[rival] = {1 + 0x1p-7F, -2 - 0x1p-6F, 1e-4F};
  EXPECT_EQ(winner(), rival);
  for (const float wrong : {0.1F, NAN, INFINITY}) {
    script.outputs[rival] = {1, -2, wrong};
    EXPECT_TRUE(is_one_warning(log_of([&] { EXPECT_EQ(winner(), usual); }), "output is wrong"));
  }
}

TEST_F(Contests, AllowForHowTheFamiliesRoundQuantizedWeights) {
  const auto accepts = [&](float first) {
    usual = default_for(problem), rival = rival_for(problem), script = {};
    script.outputs[rival] = {first, -2, 0};
    return log_of([&] { winner(); }).empty();
  };
  EXPECT_FALSE(accepts(1.1F));
  problem.spec.codes = DType::int4x2;
  problem.spec.form = {Arrangement::packed, false, DType::bf16, DType::none, 128};
  EXPECT_TRUE(accepts(1.1F));
  EXPECT_FALSE(accepts(1.3F));

  problem.spec.input = problem.spec.codes = DType::e4m3;
  problem.spec.form = {Arrangement::fp8_rows};
  EXPECT_FALSE(accepts(1.1F));
  problem.spec.fast_accumulation = true;
  EXPECT_TRUE(accepts(1.1F));
  EXPECT_FALSE(accepts(1.3F));
  problem.spec.requantizes = true;
  EXPECT_TRUE(accepts(1.3F));
  EXPECT_FALSE(accepts(2));
}

TEST_F(Contests, AreCalledOffIfTheDefaultLeavesPoison) {
  script.outputs[usual] = {1, NAN, 0};
  EXPECT_THROW(winner(), Failure);
}

TEST(TuningReport, GivesEachTacticsTimeOrWhyItHasNone) {
  const Measurement measurement{
      "key", "card", up_gemm(),
      "a",   "a",    {{"a", {4e-6, 1e-6, 2.5e-6}}, {"b", {}, "no"}, {"c", {}, "", "oh"}}};
  EXPECT_EQ(
      to_json({measurement}),
      R"({"problems": [{"key": "key", "device": "card", "operation": "gemm", )"
      R"("rows": 32, "groups": 8, "n": 512, "k": 256, )"
      R"("default": "a", "winner": "a", "tactics": [{"name": "a", "microseconds": 2.5, "launches": 3}, )"
      R"({"name": "b", "skipped": "no"}, {"name": "c", "failed": "oh"}]}]})");
}

}  // namespace
}  // namespace moiety::tune
