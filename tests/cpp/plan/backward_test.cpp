// The layer's two passes for Qwen3-30B-A3B at 16,384 tokens, on cards that are not there.
#include <gtest/gtest.h>

#include "src/backend/profile_backend.h"
#include "src/ops/moe/backward.h"
#include "src/plan/profiles.h"
#include "src/plan/wgrad.h"
#include "tests/cpp/plan/usual_layer.h"

namespace moiety::ops {
namespace {

using enum DType;

constexpr size_t kMiB = size_t{1} << 20;

constexpr FusedMoe::Problem kLayer = usual_layer(16384, 128);
constexpr FusedMoeBackward::Problem kBackward = backward_of(kLayer);

std::string family_of(const Plan& plan, const std::string& step) {
  const std::string& json = plan.explanation();
  const size_t named = json.find('"' + step + '"');
  if (named == std::string::npos) return "absent";
  const size_t first = json.find('"', json.find(':', named)) + 1;
  return json.substr(first, json.find('"', first) - first);
}

TEST(BackwardPlan, SavesOnly384MiB) {
  const ProfileBackend backend(named_profile("H100"));
  const FusedMoe forward(backend, kLayer, {});
  size_t bytes = 0;
  for (const auto& [type, shape] : forward.outputs().subspan(1))
    bytes += shape[0] * (shape.size() == 2 ? shape[1] : 1) * bytes_of(type);
  EXPECT_EQ(bytes, 384 * kMiB);
}

TEST(BackwardPlan, TakesTheTensorCoresOfEveryCard) {
  for (const auto& [card, family] :
       {std::pair("T4", "mma"), {"A100", "mma"}, {"L40S", "mma"}, {"H100", "wgmma"}}) {
    const ProfileBackend backend(named_profile(card));
    EXPECT_EQ(family_of(FusedMoe(backend, kLayer, {}), "up"), family) << card;
    const FusedMoeBackward backward(backend, kBackward, {});
    for (const char* step : {"dglu", "d_w2", "d_w1", "dx"})
      EXPECT_EQ(family_of(backward, step), family) << card << step;
  }
}

TEST(BackwardPlan, SortsAndUploadsNothingForStackedWeights) {
  for (const char* card : {"T4", "A100", "L40S", "H100"}) {
    const ProfileBackend backend(named_profile(card));
    const FusedMoeBackward backward(backend, kBackward, {});
    EXPECT_LT(backward.explanation().find("\"sort\""), backward.explanation().find("\"dglu\"")) << card;
    EXPECT_EQ(family_of(backward, "upload"), "absent") << card;
  }
}

// dz takes 384 MiB and the rows of d_x 512 MiB. The rest shares the latter's room, but for the steps'
// scratch and the sort's 2 MiB.
TEST(BackwardPlan, SharesItsWorkspaceBetweenSteps) {
  const ProfileBackend backend(named_profile("H100"));
  FusedMoeBackward::Problem problem = kBackward;
  problem.dout_storage = problem.layer.x_storage = Storage::strided;
  EXPECT_LE(FusedMoeBackward(backend, problem, {}).workspace_bytes(), (384 + 512 + 128) * kMiB);

  problem.gradients.w1 = problem.gradients.w2 = none;
  problem.layer.experts.up.codes = problem.layer.experts.down.codes = int4x2;
  const FusedMoeBackward frozen(backend, problem, {});
  EXPECT_LE(frozen.workspace_bytes(), (384 + 512 + 64 + 2) * kMiB);
  EXPECT_EQ(family_of(frozen, "dglu"), "wgmma");
}

// The passes that quantize each operand of a layer with Mixtral's widths.
std::string fp8_passes(const char* card, i32 tokens) {
  MoeProblem layer = usual_layer(tokens, 8);
  layer.top_k = 2;
  layer.experts.up = {.experts = 8, .n = 28672, .k = 4096, .may_quantize = true};
  layer.experts.down = {.experts = 8, .n = 4096, .k = 14336, .may_quantize = true};
  const ProfileBackend backend(named_profile(card));
  const FusedMoe forward(backend, layer, {});
  const FusedMoeBackward backward(backend, backward_of(layer), {});
  std::string passes;
  for (const Plan* plan : std::initializer_list<const Plan*>{&forward, &backward}) {
    for (const char* step : {"quantize w1", "quantize w2", "turn x", "turn dout"})
      if (family_of(*plan, step) != "absent") passes += concat(step, "; ");
  }
  return passes;
}

TEST(BackwardPlan, TakesFp8OnlyWhereItGains) {
  for (const char* card : {"H100", "L40S"}) {
    EXPECT_EQ(fp8_passes(card, 16384),
              "quantize w1; quantize w2; quantize w1; quantize w2; turn x; turn dout; ")
        << card;
    EXPECT_EQ(fp8_passes(card, 1), "") << card;
  }
  EXPECT_EQ(fp8_passes("A100", 16384), "");
}

TEST(BackwardPlan, GivesArraysInSharedMemoryWholeVectors) {
  const DeviceProfile& device = named_profile("H100");
  const WgradSpec spec{bf16, bf16};
  EXPECT_EQ(WgradPlan({spec, 100, 7, 64, 64}, device, {}).segments_shape().shared_bytes, 32);
  EXPECT_EQ(launch_shape(SortProblem{100, 7}, device).shared_bytes, 192);
}

}  // namespace
}  // namespace moiety::ops
