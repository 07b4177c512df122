// The backward GEMMs through the public interface: what only C can ask for.
#include <set>
#include <utility>

#include "tests/cpp/api/arrays.h"

namespace moiety::api_test {
namespace {

class Gradients : public ArraysTest {
 protected:
  // M = 3 with one row past the groups, E = 2, H = 2, I = 1
  moiety_grouped_dglu_args dglu() {
    return {.dy = floats({3, 2}, {1, 2, 3, 4, 5, 6}),
            .w = floats({2, 2, 1}, {1, 1, 2, 0}),
            .offsets = indices({2}, {1, 2}),
            .preactivation = floats({3, 2}, {2, 5, 1, -1, 9, 9}),
            .d_preactivation = floats({3, 2}),
            .activation = activation("reglu")};
  }

  // M = 3, E = 3, N = 1, K = 2
  moiety_grouped_wgrad_args wgrad() {
    return {.dy = floats({3, 1}, {1, 2, 3}),
            .x = floats({3, 2}, {1, 2, 3, 4, 5, 6}),
            .offsets = indices({3}, {2, 2, 3}),
            .out = floats({3, 1, 2})};
  }

  template <class AnyPlan, class Args>
  static void launch(const AnyPlan& plan, const Args& args) {
    std::vector<std::byte> workspace(plan.workspace_bytes(), kPoison);
    plan.run(args, workspace);
  }
};

using Floats = std::vector<float>;

TEST_F(Gradients, DgluComputesOnlyTheOutputsThatAreGiven) {
  for (const bool rows : {false, true}) {
    for (const bool columns : {false, true}) {
      moiety_grouped_dglu_args args = dglu();
      if (rows) args.d_row_scale = floats({3});
      if (columns) args.d_bias = floats({2, 2});
      const GroupedDgluPlan plan(args);
      launch(plan, args);
      EXPECT_EQ(values(args.d_preactivation), (Floats{15, 6, -6, 6, 0, 0}));
      EXPECT_EQ(plan.explain().find("row_sums") != std::string_view::npos, rows);
      EXPECT_EQ(plan.explain().find("column_sums") != std::string_view::npos, columns);
      EXPECT_TRUE(!rows || values(args.d_row_scale) == (Floats{30, -6, 0}));
      EXPECT_TRUE(!columns || values(args.d_bias) == (Floats{15, 6, -6, 6}));
    }
  }
}

TEST_F(Gradients, DgluWritesOutputsWithAnyStrides) {
  moiety_grouped_dglu_args args = dglu();
  const Tensor& all = floats({16}, Floats(16, 7));
  args.d_preactivation = view(data(all), kFloat32, {3, 2}, {1, 3});
  args.d_row_scale = view(data(all) + 10, kFloat32, {3}, {-2});
  args.d_bias = view(data(all) + 12, kFloat32, {2, 2}, {1, 2});
  launch(GroupedDgluPlan(args), args);
  EXPECT_EQ(values(all), (Floats{15, -6, 0, 6, 6, 0, 0, 7, -6, 7, 30, 7, 15, -6, 6, 6}));
}

TEST_F(Gradients, DgluIsPlannedBeforeItsOutputsExist) {
  moiety_grouped_dglu_args args = dglu();
  const moiety_tensor* const out = std::exchange(args.d_preactivation, nullptr);
  args.all_outputs = 1;
  const GroupedDgluPlan plan(args);
  EXPECT_EQ(plan.output(1).shape[0], 3);
  EXPECT_EQ(plan.output(2).shape[0], 2);

  args.d_preactivation = out;
  EXPECT_MENTIONS(refusal([&] { launch(plan, args); }), "d_row_scale is null");
  args.all_outputs = 0;
  EXPECT_MENTIONS(refusal([&] { launch(plan, args); }), "d_row_scale is wanted is false");
  args.d_row_scale = floats({3});
  args.d_bias = floats({2, 2});
  launch(plan, args);
  EXPECT_EQ(values(args.d_row_scale), (Floats{30, -6, 0}));
}

TEST_F(Gradients, DgluDoesNotWorkInPlace) {
  moiety_grouped_dglu_args args = dglu();
  args.d_preactivation = args.preactivation;
  EXPECT_MENTIONS(refusal([&] { GroupedDgluPlan{args}; }), "d_preactivation overlaps preactivation");
}

TEST_F(Gradients, AGemmWritesThePreactivationThatItIsGiven) {
  moiety_grouped_gemm_args args = gemm();
  const Floats product = run(args);
  const GroupedGemmPlan without(args);
  args.activation = activation("relu");
  args.keep_preactivation = 1;
  const GroupedGemmPlan plan(args);
  EXPECT_EQ(plan.output(1).shape[1], 4);
  args.keep_preactivation = 0;
  args.preactivation = floats({6, 4});
  run(plan, args);
  EXPECT_EQ(values(args.preactivation), product);
  EXPECT_MENTIONS(refusal([&] { run(without, args); }), "preactivation's dtype is float32");
}

TEST_F(Gradients, AWgradPlanServesFewerRows) {
  moiety_grouped_wgrad_args args = wgrad();
  const GroupedWgradPlan plan(args);
  EXPECT_EQ(run(plan, args), (Floats{7, 10, 0, 0, 15, 18}));
  args.dy = top(args.dy, 1);
  args.x = top(args.x, 1);
  args.offsets = indices({3}, {0, 1, 1});
  EXPECT_EQ(run(plan, args), (Floats{0, 0, 1, 2, 0, 0}));
}

TEST_F(Gradients, WgradWritesThroughPointers) {
  Floats memory(6, 1);
  void* const pointers[] = {&memory[4], &memory[2], memory.data()};
  const Experts separate(floats({1, 2}), pointers);
  moiety_grouped_wgrad_args args = wgrad();
  args.separate_out = separate;
  EXPECT_MENTIONS(refusal([&] { GroupedWgradPlan{args}; }), "both out and separate_out");
  args.out = nullptr;
  args.accumulate = 1;
  launch(GroupedWgradPlan(args), args);
  EXPECT_EQ(memory, (Floats{16, 19, 1, 1, 8, 11}));
}

TEST_F(Gradients, AStackedOutputNeedsAnAddressForEachElement) {
  moiety_grouped_wgrad_args args = wgrad();
  float* const middle = data(floats({32})) + 16;
  for (int64_t expert_stride = -5; expert_stride <= 5; ++expert_stride) {
    for (int64_t column_stride = -5; column_stride <= 5; ++column_stride) {
      std::set<int64_t> addresses;
      for (int64_t i = 0; i < 6; ++i) addresses.insert(i / 2 * expert_stride + i % 2 * column_stride);
      args.out = view(middle, kFloat32, {3, 1, 2}, {expert_stride, 0, column_stride});
      EXPECT_EQ(refusal([&] { launch(GroupedWgradPlan(args), args); }) == "accepted", addresses.size() == 6)
          << expert_stride << ", " << column_stride;
    }
  }
}

}  // namespace
}  // namespace moiety::api_test
