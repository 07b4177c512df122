// Ten times the tokens, or ten times the experts, take no more than ten times the workspace.
#include <gtest/gtest.h>

#include "src/backend/profile_backend.h"
#include "src/ops/moe/backward.h"
#include "src/plan/profiles.h"
#include "tests/cpp/plan/usual_layer.h"

namespace moiety::ops {
namespace {

struct Workspaces {
  size_t forward, backward;
};

Workspaces workspaces(const Backend& backend, i32 tokens, i32 experts) {
  const FusedMoe::Problem layer = usual_layer(tokens, experts);
  return {FusedMoe(backend, layer, {}).workspace_bytes(),
          FusedMoeBackward(backend, backward_of(layer), {}).workspace_bytes()};
}

TEST(Workspace, GrowsNoFasterThanTheTokens) {
  for (const DeviceProfile& card : named_profiles()) {
    const ProfileBackend backend(card);
    for (const i32 experts : {8, 128, kMaxExperts}) {
      const Workspaces usual = workspaces(backend, 8192, experts),
                       large = workspaces(backend, 81920, experts);
      EXPECT_LE(large.forward, 10 * usual.forward) << card.name << ", E " << experts;
      EXPECT_LE(large.backward, 10 * usual.backward) << card.name << ", E " << experts;
    }
  }
}

// Nothing is padded, so an expert costs only its offset and its place in a few tables.
TEST(Workspace, HardlyGrowsWithTheExperts) {
  constexpr size_t kSlack = size_t{256} * kMaxExperts;
  for (const DeviceProfile& card : named_profiles()) {
    const ProfileBackend backend(card);
    for (const i32 tokens : {16, 8192, 81920}) {
      const Workspaces usual = workspaces(backend, tokens, 128),
                       large = workspaces(backend, tokens, kMaxExperts);
      EXPECT_LE(large.forward, usual.forward + kSlack) << card.name << ", T " << tokens;
      EXPECT_LE(large.backward, usual.backward + kSlack) << card.name << ", T " << tokens;
    }
  }
}

}  // namespace
}  // namespace moiety::ops
