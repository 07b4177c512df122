// Whatever is planned can be launched, on every card.
#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "src/plan/profiles.h"
#include "tests/driver/calls.h"

namespace moiety::driver_test {
namespace {

constexpr auto kFormats = std::to_array<const char*>(
    {"fp8", "fp8_channel", "fp8_block", "int8", "int4", "mxfp8", "mxfp4", "nvfp4"});

class Draws {
 public:
  template <class T>
  T of(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  Model model() {
    Model m{.experts = of<int64_t>({1, 3, 8, 64, 129, 512}),
            .hidden = of<int64_t>({1, 8, 72, 100, 128, 384, 2048, 2880}),
            .width = of<int64_t>({1, 8, 40, 50, 128, 256, 704}),
            .dtype = of({kBFloat16, kBFloat16, kFloat16, kFloat16, kFloat32}),
            .order = of(
                {Order::row_major, Order::row_major, Order::column_major, Order::separate, Order::unaligned}),
            .activation = of({"swiglu", "swiglu", "situ", "relu2"}),
            .biases = of({false, true}),
            .batch_invariant = of({false, false, false, true}),
            .max_sms = of({0, 0, 0, 1, 7})};
    m.top_k = std::min(m.experts, of<int64_t>({1, 2, 8, 64}));
    if (m.activation != std::string("relu2"))
      m.layout = of({"gate_up", "up_gate", "interleaved", "interleaved32"});
    if (of({false, true})) {
      m.format = kFormats[random_() % kFormats.size()];
      m.experts = std::min<int64_t>(m.experts, 64);
      m.hidden = of<int64_t>({32, 96, 128, 384});
      m.width = of<int64_t>({32, 128, 160, 256});
      m.fast_accumulation = of({false, true});
    }
    return m;
  }

 private:
  std::mt19937 random_{1};
};

// The tactics that every GEMM of a plan offers.
std::set<std::string> offered_in(const std::string& explanation) {
  const std::string name = R"("name": ")", refused = R"("refused": )";
  std::set<std::string> offered, withheld;
  for (size_t at = 0; (at = explanation.find(name, at)) != std::string::npos;) {
    at += name.size();
    const bool can_run = explanation[explanation.find(refused, at) + refused.size()] == 'n';
    (can_run ? offered : withheld).insert(explanation.substr(at, explanation.find('"', at) - at));
  }
  for (const std::string& tactic : withheld) offered.erase(tactic);
  return offered;
}

class Launches : public OnMock, public ::testing::WithParamInterface<DeviceProfile> {
 protected:
  // The mock refuses an illegal launch or tensor map, and then the call throws.
  static void launch_all(int gpu, const Model& model, int64_t tokens) {
    SCOPED_TRACE(::testing::Message() << model << ", T " << tokens);
    Calls calls(gpu, model);
    for (const Call& call : calls.all(tokens)) {
      SCOPED_TRACE(call.name);
      mock::Stream stream{.capturing = true};
      Planned planned;
      ASSERT_NO_THROW(planned = call.plan(nullptr));
      EXPECT_NO_THROW(planned.run(stream));
      if (std::string_view(call.name).starts_with("grouped")) {
        for (const std::string& tactic : offered_in(planned.explain()))
          EXPECT_NO_THROW(call.plan(tactic.c_str()).run(stream)) << tactic;
      }
      EXPECT_TRUE(tokens == 0 || !stream.launches.empty());
      for (const mock::Launch& launch : stream.launches) {
        EXPECT_EQ(launch.threads % 32, 0) << launch.entry;
        EXPECT_TRUE(model.max_sms == 0 || std::cmp_less_equal(launch.blocks, model.max_sms)) << launch.entry;
      }
    }
    EXPECT_EQ(mock::pushed_contexts(), 0);
    mock::take_calls();
  }

  int gpu = mock::add_gpu(GetParam());
};

TEST_P(Launches, AreLegalForDrawnModels) {
  Draws draws;
  for (int i = 0; i < 150 && !HasFailure(); ++i)
    launch_all(gpu, draws.model(), draws.of<int64_t>({0, 1, 3, 8, 9, 50, 700, 5000}));
}

TEST_P(Launches, AreLegalAtTenTimesTheUsualSize) {
  const moiety_dtype dtype = GetParam().has_bf16_mma() ? kBFloat16 : kFloat16;
  for (const int64_t tokens : {1, 81920}) {
    for (const Order order : {Order::row_major, Order::column_major, Order::separate}) {
      launch_all(gpu,
                 {.experts = 4096,
                  .top_k = 64,
                  .hidden = 7168,
                  .width = 2048,
                  .dtype = dtype,
                  .order = order,
                  .biases = true},
                 tokens);
    }
    for (const char* format : kFormats)
      launch_all(gpu, {.experts = 4096, .top_k = 8, .hidden = 128, .dtype = dtype, .format = format}, tokens);
  }
}

INSTANTIATE_TEST_SUITE_P(Cards, Launches,
                         ::testing::ValuesIn(named_profiles().begin(), named_profiles().end()),
                         [](const ::testing::TestParamInfo<DeviceProfile>& card) {
                           std::string name = card.param.name;
                           std::erase(name, ' ');
                           return name;
                         });

}  // namespace
}  // namespace moiety::driver_test
