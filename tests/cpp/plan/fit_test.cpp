// Whatever the card and the problem, the planner offers only what can launch, and always something.
#include <cmath>

#include "src/formats/arrange.h"
#include "src/formats/quantize.h"
#include "src/plan/families/small_batch.h"
#include "src/plan/launch.h"
#include "src/plan/planner.h"
#include "src/plan/profiles.h"
#include "tests/cpp/support/mentions.h"
#include "tests/cpp/support/sandbox.h"

namespace moiety {
namespace {

constexpr GemmSpec down(DType type, Storage weights = Storage::row_major) {
  return {.input = type,
          .output = type,
          .x_storage = Storage::row_major,
          .w_storage = weights,
          .out_storage = Storage::row_major};
}

constexpr GemmSpec up(DType type, Storage weights = Storage::row_major,
                      GateLayout layout = GateLayout::gate_up) {
  GemmSpec spec = down(type, weights);
  spec.activation = Activation::swiglu;
  spec.layout = layout;
  spec.gather = true;
  return spec;
}

std::vector<GemmProblem> sweep() {
  std::vector<GemmSpec> specs;
  for (const DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    for (const Storage weights : {Storage::row_major, Storage::column_major, Storage::strided}) {
      GemmSpec summed = down(type, weights);
      summed.output = summed.bias = DType::fp32;
      summed.accumulate = true;
      specs.insert(specs.end(), {down(type, weights), up(type, weights),
                                 up(type, weights, GateLayout::interleaved), summed});
    }
  }
  struct Weights {
    i32 groups, n, k;
  };
  std::vector<GemmProblem> problems;
  for (const GemmSpec& spec : specs) {
    for (const auto [groups, n, k] : {Weights{8, 28672, 4096},
                                      {256, 4096, 7168},
                                      {8, 1024, 1024},
                                      {4096, 64, 64},
                                      {3, 70, 33},
                                      {1, 2, 0},
                                      {0, 16, 16},
                                      {2, 0, 16}}) {
      for (const i32 rows : {0, 1, 128, 2048, 1 << 20}) problems.push_back({spec, rows, groups, n, k});
    }
  }
  return problems;
}

// The named cards, an H100 that emulates each it can, and a card not yet made with little of everything.
std::vector<DeviceProfile> cards() {
  std::vector<DeviceProfile> profiles(named_profiles().begin(), named_profiles().end());
  for (const char* older : {"T4", "A100", "L40S"}) profiles.push_back(emulate(named_profile("H100"), older));
  profiles.push_back({"future", 150, 2, 48 << 10, 64 << 10, 1 << 20, 1e9, 1e11, mma_rate(150, "future")});
  return profiles;
}

::testing::AssertionResult can_launch(const GemmTactic& tactic, const GemmProblem& problem,
                                      const DeviceProfile& card) {
  const TacticReport& report = tactic.report;
  const auto refuse = [&](const char* reason) {
    return ::testing::AssertionFailure() << report.name << " on " << card.name << ": " << reason << "; rows "
                                         << problem.rows << ", n " << problem.n << ", k " << problem.k;
  };
  const int reserved = card.architecture >= 80 ? 1024 : 0;
  const int most_threads_per_sm = card.architecture == 75 ? 1024 : 1536;
  const int blocks = grid_blocks(tactic, problem);
  const bool tensor_cores = report.family != "simt";
  if (report.shared_bytes > card.shared_per_block) return refuse("a block's shared memory");
  if (report.blocks_per_sm < 1 ||
      report.blocks_per_sm * (report.shared_bytes + reserved) > card.shared_per_sm)
    return refuse("an SM's shared memory");
  if (tactic.threads > 1024 || tactic.threads * report.blocks_per_sm > most_threads_per_sm)
    return refuse("threads");
  for (const auto& [family, major] : {std::pair("wgmma", 9), {"tcgen05", 10}, {"scaled_mma", 12}}) {
    if (report.family == family && card.architecture / 10 != major) return refuse("another generation's");
  }
  if (tactic.cluster > 1 && card.architecture != 90 && report.family != "tcgen05")
    return refuse("no clusters");
  if (tensor_cores && card.architecture < 75) return refuse("no mma");
  if (tensor_cores && problem.spec.input == DType::bf16 && card.architecture < 80)
    return refuse("no bfloat16");
  if (tensor_cores && problem.spec.input == DType::fp32) return refuse("float32");
  if (blocks < 1 || blocks % tactic.cluster != 0) return refuse("the grid");
  if (is_capped(problem.max_sms, card) && blocks > problem.max_sms) return refuse("the SM cap");
  if (!std::isfinite(report.estimated_seconds)) return refuse("the estimate");
  return ::testing::AssertionSuccess();
}

void expect_all_to_launch(const GemmProblem& problem, const DeviceProfile& card) {
  ASSERT_TRUE(can_launch(choose_tactic(problem, card, "").tactic, problem, card));
  for (const GemmTactic& tactic : list_tactics(problem, card)) {
    if (tactic.refused()) {
      ASSERT_TRUE(tactic.report.refused.starts_with("needs ") ||
                  tactic.report.refused.starts_with("gathers ") ||
                  tactic.report.refused.starts_with("takes "))
          << tactic.report.refused;
    } else {
      ASSERT_TRUE(can_launch(tactic, problem, card));
    }
  }
}

TEST(Fit, TheDefaultAndEveryOfferedTacticCanLaunchOnEveryCard) {
  for (const DeviceProfile& card : cards()) {
    for (const GemmProblem& problem : sweep()) ASSERT_NO_FATAL_FAILURE(expect_all_to_launch(problem, card));
  }
}

TEST(Fit, EveryGemmKeepsWithinAnSmCap) {
  for (const DeviceProfile& card : cards()) {
    for (const int max_sms : {1, 2, 7, 39, 1000}) {
      for (const i32 rows : {1, 128, 65536})
        ASSERT_NO_FATAL_FAILURE(expect_all_to_launch({up(DType::fp16), rows, 8, 4096, 4096, max_sms}, card));
    }
  }
}

TEST(Fit, ALayerOfAThousandTokensRunsOnTheTensorCoresOfAnL40S) {
  const DeviceProfile& l40s = named_profile("L40S");
  for (const i32 intermediate : {512, 1024}) {
    for (const i32 rows : {1024, 2 * 1024, 8 * 1024}) {
      for (const GemmProblem& problem : {GemmProblem{up(DType::bf16), rows, 8, 2 * intermediate, 1024},
                                         GemmProblem{down(DType::bf16), rows, 8, 1024, intermediate}}) {
        const GemmChoice choice = choose_tactic(problem, l40s, "");
        EXPECT_EQ(choice.tactic.report.family, "mma");
        for (const TacticReport& tactic : choice.alternatives)
          EXPECT_TRUE(tactic.shared_bytes <= 101376 || !tactic.refused.empty()) << tactic.name;
      }
    }
  }
}

TEST(Fit, TheWidestMmaTileHasThreeWholeStagesOnAnA100AndFourHalvesOnAnL40S) {
  for (const auto& [card, stages] : {std::pair{"A100", "3"}, {"L40S", "4"}}) {
    const GemmTactic tactic =
        choose_tactic({up(DType::bf16), 8192, 8, 4096, 4096}, named_profile(card), "mma_256x128").tactic;
    const std::string configuration = tactic.kernel->source().configuration;
    EXPECT_NE(configuration.find(concat("kTactic{2, 128, 4, 2, ", stages)), std::string::npos)
        << configuration;
  }
}

// The GEMMs of a layer in each format that `card` may be asked for, with x as the tensor cores take it.
std::vector<GemmProblem> quantized_sweep(const DeviceProfile& card, DType type, i32 hidden,
                                         i32 intermediate) {
  using formats::Format;
  std::vector<formats::Recipe> recipes{
      {Format::int4, 16, true}, {Format::int8, 16, true}, {Format::int8, -1, true}};
  for (const std::string_view name : formats::kFormatNames) recipes.push_back({formats::parse_format(name)});
  std::vector<GemmProblem> problems;
  for (const formats::Recipe& recipe : recipes) {
    for (GemmProblem problem : {GemmProblem{up(type), 2048, 8, 2 * intermediate, hidden},
                                GemmProblem{down(type), 2048, 8, hidden, intermediate}}) {
      const formats::Layout layout = formats::layout_for(
          {.type = type, .experts = problem.groups, .n = problem.n, .k = problem.k}, recipe);
      GemmSpec& spec = problem.spec;
      spec.codes = layout.codes;
      spec.form = formats::form_for(layout, card.tensor_cores());
      if (!spec.form.is_fp8()) {
        problems.push_back(problem);
        continue;
      }
      spec.input = DType::e4m3;
      for (const ScaleSpan span : {ScaleSpan::none, ScaleSpan::row, ScaleSpan::block}) {
        for (const bool fast : {false, true}) {
          spec.x_scales = span;
          spec.fast_accumulation = fast;
          problems.push_back(problem);
        }
      }
    }
  }
  return problems;
}

TEST(Fit, EveryFormatFitsEveryCardAndRunsOnItsTensorCores) {
  for (const DeviceProfile& card : cards()) {
    for (const auto& [hidden, intermediate] : {std::pair(1024, 512), {1024, 1024}, {7168, 2048}}) {
      for (const DType type : {DType::bf16, DType::fp16}) {
        const bool has_cores = type == DType::bf16 ? card.has_bf16_mma() : card.has_mma();
        for (GemmProblem problem : quantized_sweep(card, type, hidden, intermediate)) {
          SCOPED_TRACE(card.name + ", " + ops::describe(problem.spec.form));
          for (const i32 rows : {1, 128, 2048, 1 << 20}) {
            problem.rows = rows;
            ASSERT_NO_FATAL_FAILURE(expect_all_to_launch(problem, card));
            if (card.name == "future") continue;
            ASSERT_EQ(choose_tactic(problem, card, "").tactic.report.family != "simt", has_cores) << rows;
          }
        }
      }
    }
  }
}

TEST(Fit, AGemmThatRequantizesFitsWhereverItIsOffered) {
  for (const DeviceProfile& card : cards()) {
    for (GemmProblem problem : quantized_sweep(card, DType::bf16, 1024, 512)) {
      problem.spec.requantizes = true;
      EXPECT_EQ(has_tensor_cores_for(problem, card, ""),
                card.architecture == 90 && problem.spec.gather && problem.spec.form.is_fp8())
          << card.name;
      for (const GemmTactic& tactic : list_tactics(problem, card))
        ASSERT_TRUE(tactic.refused() ? testing::AssertionSuccess() : can_launch(tactic, problem, card));
    }
  }
}

TEST(Fit, OnlyTwoPanelsOfTcgen05Requantize) {
  const DeviceProfile b200 = with_families(named_profile("B200"), "all");
  for (GemmProblem problem : quantized_sweep(b200, DType::bf16, 1024, 512)) {
    GemmSpec& spec = problem.spec;
    spec.requantizes = true;
    if (spec.form.in_order) spec.input = spec.codes, spec.x_scales = ScaleSpan::micro;
    for (const GemmTactic& tactic : list_tactics(problem, b200))
      EXPECT_EQ(!tactic.refused(), tactic.report.name == "tcgen05_256x128" && spec.gather)
          << tactic.report.name;
  }
}

TEST(Fit, EachCardAndDtypeGetsItsFamily) {
  const auto family = [](const char* card, DType type) {
    return choose_tactic({up(type), 16384, 8, 28672, 4096}, named_profile(card), "").tactic.report.family;
  };
  EXPECT_EQ(family("V100", DType::fp16), "simt");
  EXPECT_EQ(family("T4", DType::fp16), "mma");
  EXPECT_EQ(family("T4", DType::bf16), "simt");
  for (const char* card : {"A100", "A10", "RTX 3090", "L4", "L40S", "RTX 4090", "B200", "RTX 5090"})
    EXPECT_EQ(family(card, DType::bf16), "mma") << card;
  EXPECT_EQ(family("H100", DType::bf16), "wgmma");
  EXPECT_EQ(family("H100", DType::fp32), "simt");
}

TEST(Fit, ARefusedTacticCannotBeForced) {
  const GemmProblem problem{up(DType::bf16), 128, 8, 1024, 1024};
  const DeviceProfile& t4 = named_profile("T4");
  for (const GemmTactic& tactic : list_tactics(problem, t4)) {
    if (tactic.report.family == "simt") continue;
    EXPECT_MENTIONS(tactic.report.refused, tactic.report.family == "mma" ? "bfloat16" : "compute capability");
    EXPECT_MENTIONS(test::failure_of([&] { choose_tactic(problem, t4, tactic.report.name); }),
                    tactic.report.refused);
  }
}

TEST(Fit, BatchInvarianceKeepsOneFamilyForEveryNumberOfRows) {
  for (const DeviceProfile& card : cards()) {
    GemmProblem problem{
        .spec = up(DType::fp16), .rows = 65536, .groups = 8, .n = 1024, .k = 1024, .batch_invariant = true};
    const std::string family = choose_tactic(problem, card, "").tactic.report.family;
    for (; problem.rows > 0; problem.rows /= 4) {
      for (const GemmTactic& tactic : list_tactics(problem, card))
        EXPECT_TRUE(tactic.refused() || tactic.report.family == family) << card.name << tactic.report.name;
    }
  }
}

TEST(Fit, ANamedTacticOfAnyFamilyServesEveryBatchOfAnInvariantProblem) {
  const DeviceProfile& h100 = named_profile("H100");
  GemmProblem problem{down(DType::bf16), 64, 8, 1024, 4096};
  std::vector<GemmTactic> offered = list_tactics(problem, h100);
  std::erase_if(offered, [](const GemmTactic& tactic) { return tactic.refused(); });
  ASSERT_GT(offered.size(), 8);
  problem.batch_invariant = true;
  for (const GemmTactic& unnamed : list_tactics(problem, h100)) {
    if (unnamed.report.family == "mma" || unnamed.report.family == "simt" || unnamed.k_parts > 1) {
      EXPECT_MENTIONS(unnamed.report.refused, "only by name");
    }
  }
  for (const GemmTactic& named : offered) {
    for (const i32 rows : {1, 64, 65536}) {
      problem.rows = rows;
      const GemmChoice choice = choose_tactic(problem, h100, named.report.name);
      EXPECT_EQ(choice.tactic.kernel->source().configuration, named.kernel->source().configuration);
    }
  }
}

TEST(Fit, OnlyAProblemThatNeedNotBeBatchInvariantScalesItsSums) {
  GemmSpec spec = down(DType::bf16);
  spec.codes = DType::int4x2;
  spec.form = {.arrangement = Arrangement::packed, .scales = DType::fp16, .group = 128};
  // It is the last but two of the kernel's constants.
  const auto scales_sums = [](const GemmTactic& tactic) {
    return tactic.report.family == "wgmma" &&
           tactic.kernel->source().configuration.ends_with("true, false, false, };\n}\n");
  };
  GemmProblem problem{spec, 128, 64, 2048, 768};
  EXPECT_TRUE(std::ranges::any_of(list_tactics(problem, named_profile("H100")), scales_sums));
  problem.batch_invariant = true;
  EXPECT_TRUE(std::ranges::none_of(list_tactics(problem, named_profile("H100")), scales_sums));
}

TEST(Fit, OnlyAFewLongTilesAreSplitAlongK) {
  const auto k_parts = [](const GemmProblem& problem) {
    return choose_tactic(problem, named_profile("H100"), "").tactic.k_parts;
  };
  GemmProblem logits{down(DType::bf16), 64, 1, 256, 6144};
  EXPECT_GT(k_parts(logits), 1);
  EXPECT_EQ(k_parts({down(DType::bf16), 64, 1, 256, 256}), 1);
  EXPECT_EQ(k_parts({down(DType::bf16), 8192, 1, 256, 6144}), 1);
  EXPECT_EQ(k_parts({down(DType::bf16), 64, 8, 6144, 16384}), 1);
  logits.batch_invariant = true;
  EXPECT_EQ(k_parts(logits), 1);
}

TEST(Fit, ASmallBatchFitsAndLeavesRoomForExactlyOneBlockOfEachGemm) {
  for (const DeviceProfile& card : cards()) {
    for (i32 tokens = 0; tokens <= 8; ++tokens) {
      const SmallBatchProblem first{{up(DType::bf16), 4 * tokens, 64, 1536, 2048}, tokens};
      const SmallBatchProblem second{{down(DType::bf16), 4 * tokens, 64, 2048, 768}, tokens};
      const bool runs = judge(first, card).refused.empty();
      EXPECT_TRUE(card.name == "future" || runs == (card.architecture >= 80)) << card.name;
      if (!runs) continue;
      const int up_bytes = launch_shape(first, card).shared_bytes;
      const int down_bytes = launch_shape(second, card).shared_bytes;
      EXPECT_LE(std::max(up_bytes, down_bytes), card.shared_per_block);
      EXPECT_GE(launch_shape(first, card).threads, 4 * tokens);
      if (!card.has_dependent_launch()) continue;
      EXPECT_LE(up_bytes + down_bytes + 2 * 1024, card.shared_per_sm);
      EXPECT_GT(2 * (down_bytes + 1024), card.shared_per_sm);
    }
  }
}

TEST(Fit, TheSortedLayerTakesOverWhereTmaRepaysItsLaunches) {
  const auto saves = [](const char* card, i32 tokens, i32 n) {
    return judge({{up(DType::bf16), 2 * tokens, 8, n, 4096}, tokens}, named_profile(card)).seconds_saved > 0;
  };
  EXPECT_TRUE(saves("H100", 1, 1024));
  EXPECT_TRUE(saves("H100", 8, 1024));
  EXPECT_FALSE(saves("H100", 8, 28672));
  EXPECT_TRUE(saves("A100", 8, 28672));
}

TEST(Fit, TheOtherStepsKeepWithinTheCardAndAnSmCap) {
  for (const DeviceProfile& card : cards()) {
    for (const i32 tokens : {1, 100, 1 << 20}) {
      for (const int max_sms : {0, 1, 7}) {
        for (const LaunchShape& shape :
             {launch_shape(RouteProblem{tokens, kMaxExperts, max_sms}, card),
              launch_shape(RouteProblem{tokens, 256, max_sms}, card),
              launch_shape(SortProblem{8 * tokens, kMaxExperts, max_sms}, card),
              launch_shape(SortProblem{8 * tokens, 8, max_sms}, card),
              launch_shape(SpreadProblem{{}, 8 * tokens, max_sms}, card),
              launch_shape(CombineProblem{{.vectorized = true}, tokens, 7168, max_sms}, card)}) {
          EXPECT_GE(shape.blocks, 1);
          EXPECT_TRUE(!is_capped(max_sms, card) || shape.blocks <= max_sms) << card.name;
          EXPECT_LE(shape.threads, 1024);
          EXPECT_LE(shape.shared_bytes, card.shared_limit(1));
        }
      }
    }
  }
}

TEST(Fit, WithoutACapEveryRowTaskHasAWarpOfItsOwn) {
  const LaunchShape shape =
      launch_shape(CombineProblem{{.vectorized = true}, 1000, 4096}, named_profile("H100"));
  EXPECT_EQ(shape.blocks * shape.threads * kCombineVector, 1000 * 4096);
}

}  // namespace
}  // namespace moiety
