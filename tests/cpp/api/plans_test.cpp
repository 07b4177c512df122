#include <algorithm>
#include <thread>

#include "tests/cpp/api/arrays.h"

extern "C" moiety_status dot_product_from_c(float x[2], float w[2], float* out);

namespace moiety::api_test {
namespace {

using Plans = ArraysTest;
using Floats = std::vector<float>;
using Indices = std::vector<int32_t>;

TEST_F(Plans, WorkFromC) {
  float x[] = {2, 3}, w[] = {5, 7}, out = 0;
  ASSERT_EQ(dot_product_from_c(x, w, &out), MOIETY_OK) << moiety_last_error();
  EXPECT_EQ(out, 31);
}

TEST_F(Plans, DescribeOutputsThatAreNotThereYet) {
  const GroupedGemmPlan plan({.x = floats({6, 8}),
                              .w = floats({2, 4, 8}),
                              .offsets = ids({2}),
                              .activation = activation("swiglu"),
                              .out_dtype = kBFloat16});
  const moiety_output out = plan.output();
  EXPECT_EQ(Sizes(out.shape, out.shape + out.ndim), (Sizes{6, 2}));
  EXPECT_EQ(out.dtype.code, MOIETY_BFLOAT);
  EXPECT_EQ(plan.workspace_bytes(), 0);
  EXPECT_MENTIONS(refusal([&] { plan.output(1); }), "index is 1; expected 0 to 0");

  const PermutePlan permute({.x = floats({3, 5}), .ids = ids({3, 2}), .num_experts = 7});
  EXPECT_EQ(permute.output(0).shape[0], 6);
  EXPECT_EQ(permute.output(1).shape[0], 7);
  EXPECT_EQ(permute.output(2).shape[1], 2);
}

TEST_F(Plans, ServeFewerTokens) {
  // Rows of 28 bytes are strided, except when there is at most one.
  for (const int64_t hidden : {7, 8}) {
    const moiety_fused_moe_args all = layer(10, 2, 4, hidden);
    const FusedMoePlan plan(all);
    const Floats whole = run(plan, all);
    for (const int64_t tokens : {0, 1, 2, 9}) {
      moiety_fused_moe_args fewer = all;
      fewer.x = top(all.x, tokens);
      fewer.ids = top(all.ids, tokens);
      fewer.weights = top(all.weights, tokens);
      fewer.out = floats({tokens, hidden});
      EXPECT_EQ(run(plan, fewer), Floats(whole.begin(), whole.begin() + tokens * hidden));
    }
  }
}

TEST_F(Plans, ServeFewerRowsWithTheirScales) {
  constexpr moiety_dtype kE4m3{MOIETY_FLOAT8_E4M3, 8, 1};
  const std::vector<uint8_t> ones(48, 0x38);
  const Tensor& scales = floats({3, 1}, {2, 3, 5});
  const auto gemm_of = [&](int32_t rows) {
    return moiety_grouped_gemm_args{.x = view(ones.data(), kE4m3, {rows, 16}),
                                    .w = view(ones.data(), kE4m3, {1, 1, 16}),
                                    .offsets = indices({1}, {rows}),
                                    .out = floats({rows, 1}),
                                    .x_scale = top(scales, rows)};
  };
  const GroupedGemmPlan plan(gemm_of(3));
  EXPECT_EQ(run(plan, gemm_of(3)), (Floats{32, 48, 80}));
  EXPECT_EQ(run(plan, gemm_of(1)), Floats{32});
  EXPECT_EQ(run(plan, gemm_of(0)), Floats{});
}

TEST_F(Plans, ServeASmallerCapacity) {
  const auto batch_of = [&](int64_t capacity) {
    return moiety_batched_moe_args{.x = floats({2, capacity, 4}, Floats(8 * capacity, 1)),
                                   .w1 = floats({2, 1, 4}, Floats(8, 2)),
                                   .w2 = floats({2, 4, 1}, Floats(8, 3)),
                                   .counts = indices({2}, {9, 9}),
                                   .out = floats({2, capacity, 4}),
                                   .activation = activation("relu")};
  };
  const BatchedMoePlan plan(batch_of(3));
  for (const int64_t capacity : {0, 1, 2}) EXPECT_EQ(run(plan, batch_of(capacity)), Floats(8 * capacity, 24));
}

TEST_F(Plans, ServeBetterStorageButNotWorse) {
  const moiety_grouped_gemm_args aligned = gemm();
  moiety_grouped_gemm_args shifted = aligned;
  shifted.x = view(data(floats({49})) + 1, kFloat32, {6, 8});

  const Floats expected = run(aligned);
  std::fill_n(data(aligned.out), expected.size(), 0);
  EXPECT_EQ(run(GroupedGemmPlan(shifted), aligned), expected);
  EXPECT_MENTIONS(refusal([&] { run(GroupedGemmPlan(aligned), shifted); }),
                  "x is strided or unaligned, but was row-major with 16-byte alignment when planning");
}

TEST_F(Plans, SayWhatElseDiffers) {
  const FusedMoePlan plan(layer());
  const auto running = [&](const moiety_fused_moe_args& args) { return refusal([&] { run(plan, args); }); };
  EXPECT_MENTIONS(running(layer(11)), "the number of tokens is 11, but was 10");
  EXPECT_MENTIONS(running(layer(10, 2, 3)), "the number of experts is 3, but was 4");

  moiety_fused_moe_args other = layer();
  other.bias2 = floats({4, 8});
  EXPECT_MENTIONS(running(other), "bias2's dtype is float32, but was none");
  other.activation = activation("geglu");
  EXPECT_MENTIONS(running(other), "the activation is geglu, but was reglu");
}

TEST_F(Plans, BelongToOneOperation) {
  moiety_permute_args args = permutation(2);
  args.size = sizeof args;
  moiety_plan* plan = nullptr;
  check(moiety_permute_plan(&args, &plan));
  EXPECT_EQ(refusal([&] { check(moiety_combine_run(plan, nullptr, {})); }),
            "combine: the plan is for permute; expected one for combine");
  moiety_plan_destroy(plan);
}

TEST_F(Plans, AreSharedBetweenEqualProblems) {
  const auto identity = [](const FusedMoePlan& plan) {
    return static_cast<const void*>(plan.explain().data());
  };
  const FusedMoePlan plan(layer());
  moiety_fused_moe_args args = layer();
  EXPECT_EQ(identity(FusedMoePlan(args)), identity(plan));
  args.max_workspace_bytes = size_t{1} << 30;
  EXPECT_NE(identity(FusedMoePlan(args)), identity(plan));
}

TEST_F(Plans, AreMadeAndRunFromManyThreads) {
  const moiety_fused_moe_args args = layer(13);
  std::vector<Floats> results(4);
  std::vector<std::jthread> threads;
  for (Floats& result : results) {
    moiety_fused_moe_args own = args;
    own.out = floats({13, 8});
    threads.emplace_back([own, &result] { result = run(own); });
  }
  threads.clear();
  for (const Floats& result : results) EXPECT_EQ(result, run(args));
}

TEST_F(Plans, NameBothSizesOfAShortWorkspace) {
  const moiety_fused_moe_args args = layer();
  const FusedMoePlan plan(args);
  std::vector<std::byte> workspace(100);
  EXPECT_EQ(
      refusal([&] { plan.run(args, workspace); }),
      "fused_moe: the workspace has 100 bytes; expected at least " + std::to_string(plan.workspace_bytes()));
}

TEST_F(Plans, NameTheGemmOfAWrongTactic) {
  EXPECT_MENTIONS(refusal(layer(), &moiety_fused_moe_args::up_tactic, "none"), "fused_moe: up_tactic: ");
  EXPECT_MENTIONS(refusal(layer(), &moiety_fused_moe_args::down_tactic, "none"), "fused_moe: down_tactic: ");
}

TEST_F(Plans, StayWithinEveryCapAndGiveTheSameResult) {
  moiety_fused_moe_args args = layer(37);
  args.w2 = separate(args.w2.stacked);
  const Floats x = values(args.x);
  const Floats expected = run(args);
  const size_t most = FusedMoePlan(args).workspace_bytes();
  moiety_fused_moe_args one_token = layer(1);
  one_token.w2 = args.w2;
  const size_t least = FusedMoePlan(one_token).workspace_bytes();
  EXPECT_MENTIONS(refusal(args, &moiety_fused_moe_args::max_workspace_bytes, least - 1),
                  "expected at least " + std::to_string(least));

  args.out = args.x;
  for (args.max_workspace_bytes = least; args.max_workspace_bytes < most; args.max_workspace_bytes += 199) {
    const FusedMoePlan plan(args);
    EXPECT_LE(plan.workspace_bytes(), args.max_workspace_bytes);
    EXPECT_FALSE(test::mentions(plan.explain(), "\"chunks\": 1,"));
    std::ranges::copy(x, data(args.x));
    EXPECT_EQ(run(plan, args), expected);
  }
}

TEST_F(Plans, NeedUnder400MiBForALargeLayer) {
  const FusedMoePlan plan({.x = phantom(kBFloat16, {8192, 2048}),
                           .w1 = phantom(kBFloat16, {128, 2 * 768, 2048}),
                           .w2 = phantom(kBFloat16, {128, 2048, 768}),
                           .ids = phantom(kInt32, {8192, 8}),
                           .weights = phantom(kFloat32, {8192, 8})});
  EXPECT_LT(plan.workspace_bytes(), size_t{400} << 20);
  EXPECT_MENTIONS(plan.explain(), "\"chunks\": 1,");
}

TEST_F(Plans, WriteZerosForALayerWithAnySizeOfZero) {
  EXPECT_EQ(FusedMoePlan(layer(0)).workspace_bytes(), 0);
  EXPECT_EQ(run(layer(0)), Floats());
  EXPECT_EQ(run(layer(3, 2, 4, 0)), Floats());
  EXPECT_EQ(run(layer(3, 0)), Floats(24));
  EXPECT_EQ(run(layer(3, 2, 0)), Floats(24));
  EXPECT_EQ(run(layer(3, 2, 4, 8, 0)), Floats(24));

  moiety_fused_moe_args unmapped = layer(3);
  unmapped.expert_map = ids({0});
  EXPECT_EQ(run(unmapped), Floats(24));
}

TEST_F(Plans, MultiplyWithNoExpertsOrNoColumns) {
  moiety_grouped_gemm_args args = gemm();
  const Experts none(floats({4, 8}), {});
  args.w = none;
  args.offsets = ids({0});
  EXPECT_EQ(run(args), Floats(24));

  EXPECT_EQ(run({.x = floats({2, 0}),
                 .w = floats({1, 2, 0}),
                 .offsets = indices({1}, {1}),
                 .out = floats({2, 2}),
                 .bias = floats({1, 2}, {3, 4})}),
            (Floats{3, 4, 0, 0}));
}

TEST_F(Plans, TakeAlphaOfAnyRank) {
  moiety_grouped_gemm_args args{.x = floats({4, 1}, {1, 1, 1, 1}),
                                .w = separate(floats({4, 1, 1}, {1, 2, 3, 4})),
                                .offsets = indices({4}, {1, 2, 3, 4}),
                                .out = floats({4, 1})};
  const float alphas[] = {10, 0, 20, 0, 30, 0, 40};
  args.alpha = view(alphas, kFloat32, {});
  EXPECT_EQ(run(args), (Floats{10, 20, 30, 40}));
  args.alpha = view(alphas + 6, kFloat32, {2, 1, 2}, {-4, 9, -2});
  EXPECT_EQ(run(args), (Floats{40, 60, 60, 40}));
  EXPECT_MENTIONS(refusal(args, &moiety_grouped_gemm_args::alpha, view(alphas, kFloat32, {2, 2}, {2, 4})),
                  "expected evenly spaced values");
}

TEST_F(Plans, PermuteAndCombine) {
  const moiety_permute_args parts = permutation(2);
  EXPECT_EQ(run(parts), (Floats{1, 2, 5, 6, 1, 2, 3, 4, 0, 0, 0, 0}));
  EXPECT_EQ(values<int32_t>(parts.offsets), (Indices{2, 4}));
  EXPECT_EQ(values<int32_t>(parts.rows), (Indices{2, 0, -1, 3, 1, -1}));
  EXPECT_EQ(run({.y = parts.out,
                 .rows = parts.rows,
                 .weights = floats({3, 2}, {1, 2, 3, 4, 5, 6}),
                 .out = floats({3, 2})}),
            (Floats{3, 6, 12, 16, 25, 30}));

  const moiety_permute_args no_experts = permutation(0);
  EXPECT_EQ(run(no_experts), Floats(12));
  EXPECT_EQ(values<int32_t>(no_experts.rows), Indices(6, -1));
}

}  // namespace
}  // namespace moiety::api_test
