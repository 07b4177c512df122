// The tuner's copies stay inside its memory, its launches are legal, and it gives the memory back.
#include "src/cuda/backend.h"
#include "src/plan/profiles.h"
#include "src/tune/tuner.h"
#include "tests/cpp/support/mentions.h"
#include "tests/driver/on_mock.h"

namespace moiety::driver_test {
namespace {

using Tuning = OnMock;

// The mock computes nothing, so only outputs that are added to come out finite.
TEST_F(Tuning, MeasuresGemmsAndWgrads) {
  DeviceProfile card = named_profile("H100");
  card.l2_bytes = 1 << 20;
  const int gpu = mock::add_gpu(card);
  const Backend& backend = cuda::backend(gpu);
  const GemmProblem gemm{{.input = DType::bf16, .output = DType::bf16, .accumulate = true}, 512, 4, 256, 128};
  const WgradProblem wgrad{{DType::bf16, DType::fp32, Gathered::x, true}, 8192, 4, 256, 256};
  EXPECT_FALSE(backend.wgrad(wgrad, {})->report().tuned);

  const tune::Tuner::Scope scope = tune::tuner().begin({}, true);
  EXPECT_TRUE(backend.gemm(gemm, {})->report().tuned);
  EXPECT_TRUE(backend.wgrad(wgrad, {})->report().tuned);
  const std::string report = tune::tuner().report(scope);
  tune::tuner().end(scope);
  tune::tuner().forget();

  EXPECT_MENTIONS(report, R"({"name": "wgmma_128x256", "microseconds": 1000)");
  EXPECT_EQ(report.find("failed"), std::string::npos) << report;
  EXPECT_EQ(mock::holdings(gpu).bytes, 0);
  EXPECT_EQ(mock::pushed_contexts(), 0);
}

}  // namespace
}  // namespace moiety::driver_test
