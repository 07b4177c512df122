#include <dlfcn.h>

#include <cmath>
#include <thread>

#include "tests/cpp/api/arrays.h"

namespace moiety::api_test {
namespace {

using Checks = ArraysTest;
using Gemm = moiety_grouped_gemm_args;
using Layer = moiety_fused_moe_args;
using Permutation = moiety_permute_args;

TEST_F(Checks, NameTheShapeGivenAndTheShapeExpected) {
  EXPECT_EQ(refusal(gemm(), &Gemm::x, floats({6})), "grouped_gemm: x has shape [6]; expected [M, K]");
  EXPECT_EQ(refusal(gemm(), &Gemm::w, floats({2, 4, 16})),
            "grouped_gemm: w has shape [2, 4, 16], but x has shape [6, 8]; expected [E, N, 8]");
  EXPECT_EQ(refusal(gemm(), &Gemm::out, floats({6, 5})),
            "grouped_gemm: out has shape [6, 5], but x has shape [6, 8] and w has shape [2, 4, 8]; expected "
            "[6, 4]");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::offsets, ids({3})), "offsets has shape [3]");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::bias, floats({4})), "expected [2, 4]");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::row_bias, floats({2, 4})), "expected [6, 4]");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::row_scale, floats({6, 1})), "expected [6]");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::alpha, floats({3})), "alpha has 3 values");
  EXPECT_MENTIONS(refusal(layer(), &Layer::w2, floats({4, 8, 24})), "expected [4, 8, 12]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::w2, separate(floats({3, 8, 12}))), "w2 has shape [3, 8, 12]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::ids, ids({9, 2})), "expected [10, k]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::weights, floats({10, 3})), "expected [10, 2]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::bias1, floats({4, 12})), "expected [4, 24]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::bias2, floats({4, 12})), "expected [4, 8]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::expert_map, ids({2, 2})), "expert_map has shape [2, 2]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::w1, floats({4, 23, 8})), "expected an even number of rows");
}

TEST_F(Checks, RefuseDtypesWithTheirOwnStatus) {
  EXPECT_EQ(refusal(gemm(), &Gemm::x, phantom({MOIETY_FLOAT, 64, 1}, {6, 8}), MOIETY_BAD_TYPE),
            "grouped_gemm: x has dtype float64; expected bfloat16, float16 or float32");
  EXPECT_EQ(refusal(gemm(), &Gemm::w, phantom(kFloat16, {2, 4, 8}), MOIETY_BAD_TYPE),
            "grouped_gemm: w has dtype float16; expected float32, like x");
  EXPECT_EQ(refusal(gemm(), &Gemm::out_dtype, kBFloat16, MOIETY_BAD_TYPE),
            "grouped_gemm: out has dtype float32; expected bfloat16, like out_dtype");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::out_dtype, kInt32, MOIETY_BAD_TYPE), "out_dtype has dtype int32");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::offsets, floats({2}), MOIETY_BAD_TYPE), "expected int32 or int64");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, phantom({MOIETY_FLOAT, 32, 4}, {6, 8}), MOIETY_BAD_TYPE),
                  "lanes 4");
  EXPECT_MENTIONS(refusal(permutation(2), &Permutation::offsets, phantom(kInt64, {2}), MOIETY_BAD_TYPE),
                  "offsets has dtype int64; expected int32");
}

TEST_F(Checks, RefuseMixedAndUnknownDevices) {
  EXPECT_EQ(refusal(gemm(), &Gemm::offsets, phantom(kInt32, {2}, gpu(1))),
            "grouped_gemm: offsets is on cuda:1, but x is on cpu; expected the same device");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::alpha, phantom(kFloat32, {2}, gpu())), "alpha is on cuda:0");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, phantom(kFloat32, {6, 8}, {8, 0})), "DLPack type 8");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, phantom(kFloat32, {6, 8}, gpu(-1))), "cuda:-1");
  EXPECT_EQ(
      refusal(gemm(), &Gemm::x, view(data(floats({6, 8})), kFloat32, {6, 8}, {}, {MOIETY_CUDA_HOST, 0})),
      "accepted");
}

TEST_F(Checks, SayWhatAGpuTensorLacksWithoutADriver) {
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "this machine has a CUDA driver";
  const Gemm args{.x = phantom(kBFloat16, {6, 8}, gpu()),
                  .w = phantom(kBFloat16, {2, 4, 8}, gpu()),
                  .offsets = phantom(kInt32, {2}, gpu())};
  const std::string message = refusal([&] { run(args); }, MOIETY_UNAVAILABLE);
  EXPECT_TRUE(test::mentions(message, "driver") || test::mentions(message, "-DMOIETY_CUDA=ON")) << message;
}

TEST_F(Checks, EnforceTheLimits) {
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::w, phantom(kFloat32, {4097, 4, 8})), "at most 4096 experts");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, phantom(kFloat32, {int64_t{1} << 31, 8})),
                  "expected extents from 0");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, phantom(kFloat32, {-1, 8})), "x has shape [-1, 8]");
  EXPECT_MENTIONS(refusal(layer(), &Layer::ids, ids({10, 65})), "a top-k of at most 64");
  EXPECT_MENTIONS(refusal(permutation(2), &Permutation::num_experts, 4097), "expected 0 to 4096");
  EXPECT_MENTIONS(refusal(permutation(2), &Permutation::num_experts, -1), "num_experts is -1");

  Layer many = layer();
  many.x = phantom(kFloat32, {1 << 30, 8});
  EXPECT_MENTIONS(refusal(many, &Layer::ids, phantom(kInt32, {1 << 30, 2})), "at most 2147418112 elements");
}

TEST_F(Checks, RefuseTensorsThatCannotBeRead) {
  const char* const memory = data<char>(floats({7, 8}));
  EXPECT_EQ(refusal(gemm(), &Gemm::x, nullptr), "grouped_gemm: x is null; expected a tensor");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::w, {}), "w has 0 of stacked");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::out, nullptr), "out is null");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, view(nullptr, kFloat32, {6, 8})), "null data");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, view(memory + 2, kFloat32, {6, 8})), "its 4-byte elements");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::x, view(memory, kFloat32, {6, 8}, {INT64_MIN, 1})),
                  "fits in memory");
  EXPECT_MENTIONS(refusal(permutation(2), &Permutation::rows, view(memory, kInt32, {3, 2}, {4, 1})), "dense");
}

TEST_F(Checks, RefuseOptionsThatExcludeEachOther) {
  Gemm args = gemm();
  args.bias = floats({2, 4});
  args.accumulate = 1;
  EXPECT_MENTIONS(refusal(args, &Gemm::row_bias, floats({6, 4})), "both bias and row_bias");
  EXPECT_MENTIONS(refusal(args, &Gemm::out, nullptr), "accumulate is set");

  Layer shard = layer();
  shard.first_expert = 4;
  EXPECT_MENTIONS(refusal(shard, &Layer::expert_map, ids({8})), "first_expert is 4 and expert_map is given");
  EXPECT_MENTIONS(refusal(shard, &Layer::first_expert, -1), "first_expert is -1");
}

TEST_F(Checks, RefuseSenselessActivations) {
  const auto parsing = [](const char* kind, const ActivationOptions& options) {
    return refusal([&] { activation(kind, options); });
  };
  EXPECT_MENTIONS(parsing("swish", {}), "'swish'; expected identity, relu,");
  EXPECT_MENTIONS(parsing("swiglu", {.layout = "mixed"}), "interleaved or interleaved32");
  EXPECT_MENTIONS(parsing("relu", {.layout = "up_gate"}), "relu is not gated");
  EXPECT_MENTIONS(parsing("geglu", {.limit = 7}), "limit is 7, but geglu does not use it");
  EXPECT_MENTIONS(parsing("swiglu_step", {.alpha = 1}), "swiglu_step does not use it");
  EXPECT_MENTIONS(parsing("swiglu", {.beta = NAN}), "expected a finite number");
  EXPECT_MENTIONS(parsing("swiglu", {.limit = NAN}), "expected a positive number");
  EXPECT_MENTIONS(parsing("swiglu", {.limit = 0}), "expected a positive number");
  EXPECT_MENTIONS(parsing("situ", {.beta = 0}), "situ divides by it");
  EXPECT_EQ(parsing("swiglu", {.alpha = 0, .limit = INFINITY}), "accepted");
  EXPECT_MENTIONS(refusal(gemm(), &Gemm::activation, {.kind = 13}), "kind is 13");
  EXPECT_MENTIONS(refusal(layer(), &Layer::activation, {.layout = -1}), "layout is -1");
}

TEST_F(Checks, RefuseBadOffsetsBeforeWritingAnything) {
  const Gemm args = gemm();
  const std::vector<float> before = values(args.out);
  EXPECT_MENTIONS(refusal(args, &Gemm::offsets, indices({2}, {4, 3})),
                  "offsets[1] is 3, but offsets[0] is 4");
  EXPECT_MENTIONS(refusal(args, &Gemm::offsets, indices({2}, {2, 7})), "offsets[1] is 7, but x has 6 rows");
  EXPECT_MENTIONS(refusal(args, &Gemm::offsets, indices({2}, {-1, 6})), "offsets[0] is -1");
  EXPECT_EQ(values(args.out), before);
}

TEST_F(Checks, RefuseAnOutputThatOverlaps) {
  Gemm args = gemm();
  const float* const buffer = data(floats({6, 12}));
  args.x = view(buffer, kFloat32, {6, 8}, {12, 1});
  EXPECT_EQ(refusal(args, &Gemm::out, view(buffer + 8, kFloat32, {6, 4}, {12, 1})), "accepted");
  EXPECT_MENTIONS(refusal(args, &Gemm::out, view(buffer + 7, kFloat32, {6, 4}, {12, 1})), "out overlaps x");
  EXPECT_MENTIONS(refusal(args, &Gemm::out, view(data(args.out), kFloat32, {6, 4}, {0, 1})),
                  "elements overlap");

  const float* const memory = data(floats({96}));
  const Experts apart(std::vector{view(memory + 64, kFloat32, {4, 8}), view(memory, kFloat32, {4, 8})});
  args.w = apart;
  EXPECT_EQ(refusal(args, &Gemm::out, view(memory + 40, kFloat32, {6, 4})), "accepted");
  EXPECT_MENTIONS(refusal(args, &Gemm::out, view(memory + 41, kFloat32, {6, 4})), "out overlaps w");
  EXPECT_MENTIONS(refusal(args, &Gemm::out, view(memory + 31, kFloat32, {6, 4})), "out overlaps w");

  Layer shifted = layer();
  shifted.x = view(memory, kFloat32, {10, 8});
  EXPECT_MENTIONS(refusal(shifted, &Layer::out, view(memory + 8, kFloat32, {10, 8})), "or exactly x");

  const Permutation parts = permutation(2);
  EXPECT_MENTIONS(refusal(parts, &Permutation::offsets, view(parts.rows->data, kInt32, {2})),
                  "rows overlaps offsets");
}

TEST_F(Checks, RefuseSeparateWeightsThatDisagree) {
  const auto binding = [&](const Tensor& second, moiety_status status = MOIETY_BAD_VALUE) {
    return refusal([&] { const Experts experts(std::vector{floats({4, 8}), second}); }, status);
  };
  EXPECT_EQ(binding(floats({4, 9})),
            "separate weights: expert 1 has shape [4, 9], but expert 0 has shape [4, 8]; expected [4, 8]");
  EXPECT_MENTIONS(binding(phantom(kFloat16, {4, 8}), MOIETY_BAD_TYPE), "expert 1 has dtype float16");
  EXPECT_MENTIONS(binding(phantom(kFloat32, {4, 8}, gpu())), "expert 1 is on cuda:0");
  EXPECT_MENTIONS(binding(view(nullptr, kFloat32, {4, 8})), "null data");
  EXPECT_MENTIONS(refusal([] { const Experts none(std::vector<Tensor>{}); }), "there are 0 experts");
}

TEST_F(Checks, AcceptALaterStructOnlyIfItsNewFieldsAreZero) {
  struct {
    Gemm args;
    int64_t new_field;
  } later{gemm(), 0};
  const auto planning = [&](size_t size) {
    later.args.size = size;
    moiety_plan* plan = nullptr;
    const moiety_status status = moiety_grouped_gemm_plan(&later.args, &plan);
    moiety_plan_destroy(plan);
    return refusal([&] { check(status); });
  };
  EXPECT_EQ(planning(sizeof later), "accepted");
  EXPECT_MENTIONS(planning(0), "expected the struct's sizeof");
  EXPECT_MENTIONS(planning(sizeof(Gemm) - 4), "expected the struct's sizeof");
  EXPECT_MENTIONS(planning(SIZE_MAX), "expected the struct's sizeof");
  later.new_field = 1;
  EXPECT_MENTIONS(planning(sizeof later), "expected the rest to be 0");
}

TEST_F(Checks, RefuseNullHandles) {
  moiety_plan* plan = nullptr;
  moiety_output output;
  EXPECT_MENTIONS(refusal([&] { check(moiety_combine_plan(nullptr, &plan)); }), "combine: args is null");
  EXPECT_MENTIONS(refusal([&] { check(moiety_combine_plan(nullptr, nullptr)); }), "plan is null");
  EXPECT_MENTIONS(refusal([&] { check(moiety_combine_run(nullptr, nullptr, {})); }), "plan is null");
  EXPECT_MENTIONS(refusal([&] { check(moiety_plan_output(nullptr, 0, &output)); }), "plan is null");
  EXPECT_MENTIONS(refusal([&] { check(moiety_add_nvrtc_folder(nullptr)); }), "folder is null");
  EXPECT_EQ(moiety_plan_explain(nullptr), nullptr);
}

TEST_F(Checks, KeepAMessageForEachThread) {
  EXPECT_EQ(moiety_combine_plan(nullptr, nullptr), MOIETY_BAD_VALUE);
  std::thread([] {
    EXPECT_STREQ(moiety_last_error(), "");
    EXPECT_EQ(moiety_permute_plan(nullptr, nullptr), MOIETY_BAD_VALUE);
  }).join();
  EXPECT_MENTIONS(moiety_last_error(), "combine: ");
}

}  // namespace
}  // namespace moiety::api_test
