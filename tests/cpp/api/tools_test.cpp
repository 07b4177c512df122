#include "moiety/tools.h"

#include "tests/cpp/api/arrays.h"
#include "tests/cpp/support/sandbox.h"

namespace moiety::api_test {
namespace {

using Handle = std::unique_ptr<moiety_plan, decltype(&moiety_plan_destroy)>;

constexpr moiety_model kMixtral{
    .size = sizeof(moiety_model), .experts = 8, .top_k = 2, .hidden = 4096, .intermediate = 14336};

Handle plan_of(const moiety_model& model, const char* device, int64_t tokens) {
  moiety_plan* plan = nullptr;
  check(moiety_model_plan(&model, device, tokens, &plan));
  return {plan, moiety_plan_destroy};
}

// Every number that follows `key` in a JSON text.
std::vector<int> numbers(const std::string& json, const std::string& key) {
  const std::string label = '"' + key + "\": ";
  std::vector<int> found;
  for (size_t at = json.find(label); at != std::string::npos; at = json.find(label, at + 1))
    found.push_back(std::stoi(json.substr(at + label.size())));
  return found;
}

class Models : public ArraysTest {
 protected:
  static std::string explain(const moiety_model& model, const char* device, int64_t tokens = 512) {
    return moiety_plan_explain(plan_of(model, device, tokens).get());
  }

  template <class Field>
  static std::string model_refusal(Field moiety_model::*field, std::type_identity_t<Field> value,
                                   moiety_status status = MOIETY_BAD_VALUE) {
    moiety_model model = kMixtral;
    model.*field = value;
    return refusal([&] { plan_of(model, "L4", 1); }, status);
  }
};

TEST_F(Models, GiveThePlanOfTheirTensorsOnTheCpu) {
  moiety_fused_moe_args args = layer();
  args.size = sizeof args;
  args.bias1 = floats({4, 24});
  args.bias2 = floats({4, 8});
  const std::vector<float> expected = run(args);
  std::fill_n(data(args.out), expected.size(), 0.5F);

  const Handle plan = plan_of({.size = sizeof(moiety_model),
                               .experts = 4,
                               .top_k = 2,
                               .hidden = 8,
                               .intermediate = 12,
                               .dtype = kFloat32,
                               .activation = args.activation,
                               .biases = 1},
                              "cpu", 10);
  std::vector<std::byte> workspace(moiety_plan_workspace_bytes(plan.get()));
  check(moiety_fused_moe_run(plan.get(), &args, {nullptr, workspace.data(), workspace.size()}));
  EXPECT_EQ(values(args.out), expected);
}

TEST_F(Models, AreExplainedOnAProfileButNotRun) {
  const Handle plan = plan_of(kMixtral, "l40s", 512);
  EXPECT_MENTIONS(moiety_plan_explain(plan.get()), R"("device": "L40S")");
  EXPECT_MENTIONS(moiety_plan_explain(plan.get()), R"("step": "up", "family": "mma")");
  EXPECT_EQ(moiety_plan_workspace_bytes(plan.get()),
            moiety_plan_workspace_bytes(plan_of(kMixtral, "cpu", 512).get()));
  moiety_fused_moe_args args = layer();
  args.size = sizeof args;
  EXPECT_MENTIONS(refusal([&] { check(moiety_fused_moe_run(plan.get(), &args, {})); }), "the profile L40S");
}

TEST_F(Models, WithColumnMajorWeightsReachThePlannerAsSuch) {
  moiety_model model = kMixtral;
  model.intermediate = 4;  // a gate is then half a vector
  EXPECT_FALSE(test::mentions(explain(model, "A100"), "column-major"));
  model.column_major = 1;
  EXPECT_MENTIONS(explain(model, "A100"), "column-major");
}

TEST_F(Models, InAFormatGetThePassesThatTheCardNeeds) {
  moiety_model model = kMixtral;
  model.format = "fp8_block";
  const auto has_step = [&](const char* card, const std::string& step) {
    return test::mentions(explain(model, card), R"("step": ")" + step);
  };
  EXPECT_TRUE(has_step("H100", "recode and sort") && !has_step("H100", "requantize"));
  EXPECT_TRUE(has_step("L40S", "recode and sort") && has_step("L40S", "requantize"));
  EXPECT_FALSE(has_step("A100", "recode and sort") || has_step("cpu", "recode and sort"));
  EXPECT_MENTIONS(model_refusal(&moiety_model::format, "fp6"), "format is 'fp6'");
  EXPECT_MENTIONS(model_refusal(&moiety_model::group_size, 64), "model.format is not");
}

TEST_F(Models, KeepEveryKernelWithinAnSmCap) {
  moiety_model model = kMixtral;
  for (const char* card : {"T4", "A100", "H100"}) {
    for (const int max_sms : {1, 8}) {
      model.max_sms = max_sms;
      EXPECT_EQ(numbers(explain(model, card, 4096), "blocks"), std::vector(4, max_sms)) << card;
    }
  }
}

TEST_F(Models, AreChecked) {
  EXPECT_EQ(model_refusal(&moiety_model::experts, 0), "model_plan: model.experts is 0; expected 1 to 4096");
  EXPECT_MENTIONS(model_refusal(&moiety_model::top_k, 65), "model.top_k is 65");
  EXPECT_MENTIONS(model_refusal(&moiety_model::precision, 3), "the precision of w1 is 3");
  EXPECT_MENTIONS(model_refusal(&moiety_model::hidden, -1), "model.hidden is -1");
  EXPECT_MENTIONS(model_refusal(&moiety_model::intermediate, INT64_MAX), "model.intermediate is");
  EXPECT_MENTIONS(model_refusal(&moiety_model::dtype, kInt32, MOIETY_BAD_TYPE), "dtype int32");
  EXPECT_MENTIONS(model_refusal(&moiety_model::max_sms, -1), "max_sms is -1");
  EXPECT_MENTIONS(model_refusal(&moiety_model::size, 0), "model.size is 0");
  EXPECT_MENTIONS(refusal([] { plan_of(kMixtral, "L4", -1); }), "tokens is -1");
  EXPECT_MENTIONS(refusal([] { plan_of(kMixtral, nullptr, 1); }), "device is null");
  for (const char* device : {"", "cuda", "cuda:", "cuda:-1", "cuda:0x", "cuda:99999999999", "P100"})
    EXPECT_MENTIONS(refusal([&] { plan_of(kMixtral, device, 1); }), "expected cpu, cuda:N, V100");
  EXPECT_MENTIONS(refusal([] { check(moiety_warm(&kMixtral, "cpu", 1, "unused", {})); }), "compiles nothing");
}

using SmCaps = ArraysTest;

TEST_F(SmCaps, MustNotBeNegative) {
  const moiety_combine_args combine{.y = floats({2, 4}), .rows = ids({2, 1}), .weights = floats({2, 1})};
  EXPECT_MENTIONS(refusal(gemm(), &moiety_grouped_gemm_args::max_sms, -1), "grouped_gemm: max_sms is -1");
  EXPECT_MENTIONS(refusal(layer(), &moiety_fused_moe_args::max_sms, -1), "fused_moe: max_sms is -1");
  EXPECT_MENTIONS(refusal(permutation(2), &moiety_permute_args::max_sms, -1), "permute: max_sms is -1");
  EXPECT_MENTIONS(refusal(combine, &moiety_combine_args::max_sms, -1), "combine: max_sms is -1");
}

TEST_F(SmCaps, AreIgnoredOnTheCpu) {
  moiety_fused_moe_args args = layer();
  const std::vector<float> expected = run(args);
  args.max_sms = 1;
  EXPECT_EQ(run(args), expected);
}

using Reports = test::Sandbox;

TEST_F(Reports, ListTheProfiles) {
  const char* json = nullptr;
  check(moiety_profiles(&json));
  EXPECT_EQ(numbers(json, "architecture"),
            (std::vector{70, 75, 80, 86, 86, 89, 89, 89, 90, 90, 100, 103, 120, 120, 121}));
  EXPECT_MENTIONS(json,
                  R"("L40S", "architecture": 89, "target": "sm_89", "sms": 142, "shared_per_block": 101376)");
}

TEST_F(Reports, DescribeAMissingNvrtcInsteadOfFailing) {
  hide_nvrtc();
  const char* json = nullptr;
  check(moiety_doctor(&json));
  EXPECT_MENTIONS(json, R"("nvrtc": {"path": null, "version": null, "error": ")");
  EXPECT_MENTIONS(json, R"({"name": "cpu_generic", "refused": null})");
  if (test::mentions(json, R"("cuda": true)")) {
    EXPECT_MENTIONS(json, concat(R"("looked": [{"path": )", folder / "no-nvrtc.so", R"(, "error": ")"));
    EXPECT_MENTIONS(json, concat(folder / "cache", R"(, "entries": 0, "bytes": 0, "writable": true)"));
  }
}

using Precision = test::Sandbox;

TEST_F(Precision, IsUsedOnlyWithAnEnabledFamilyThatGainsByIt) {
  moiety_model model = kMixtral;
  model.format = "mxfp4";
  const auto multiplies = [&](const char* card, const std::string& dtype) {
    return test::mentions(moiety_plan_explain(plan_of(model, card, 512).get()), R"("dtype": ")" + dtype);
  };
  model.precision = MOIETY_PRECISION_FP4;
  set("MOIETY_FAMILIES", "-tcgen05");
  EXPECT_FALSE(multiplies("B200", "float4"));
  set("MOIETY_FAMILIES", "all");
  for (const auto& [precision, dtype] : {std::pair(MOIETY_PRECISION_DEFAULT, "bfloat16"),
                                         {MOIETY_PRECISION_FP8, "float8_e4m3fn"},
                                         {MOIETY_PRECISION_FP4, "float4_e2m1fn_x2"}}) {
    model.precision = precision;
    EXPECT_TRUE(multiplies("B200", dtype) && multiplies("RTX 5090", dtype)) << dtype;
    EXPECT_EQ(multiplies("H100", "float"), precision == MOIETY_PRECISION_FP8) << dtype;
  }
}

}  // namespace
}  // namespace moiety::api_test
