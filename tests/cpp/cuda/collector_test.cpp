// The kernels that are collected from one plan also serve the choices of other batches.
#include "src/cuda/collector.h"

#include <gtest/gtest.h>

#include "src/cuda/kernel_store.h"
#include "src/ops/moe/chunk.h"
#include "src/plan/planner.h"
#include "src/plan/profiles.h"
#include "tests/cpp/plan/usual_layer.h"

namespace moiety::cuda {
namespace {

ops::MoeProblem allowing_fp8_rows(i32 tokens) {
  ops::MoeProblem layer = ops::usual_layer(tokens, 128);
  layer.saves = false;
  for (ops::Projection* w : {&layer.experts.up, &layer.experts.down}) {
    w->codes = DType::int4x2;
    w->form = {.arrangement = Arrangement::packed, .scales = DType::bf16, .group = 128};
    w->precision = DType::e4m3;
  }
  return layer;
}

TEST(Collecting, CoversEachGemmWithAndWithoutFp8Rows) {
  const ops::ProfileBackend backend(named_profile("H100"));
  const DeviceProfile& card = backend.profile();
  const PlanMaker plan = [](const Backend& collector) { ops::FusedMoe(collector, allowing_fp8_rows(1), {}); };
  Wanted wanted;
  collect(
      wanted, card, [&](const DeviceProfile&) { return std::vector{plan}; }, Tactics::of_chosen_families);

  const ops::MoeProblem layer = allowing_fp8_rows(2048);
  const auto given = ops::ChunkGemms(layer, {}, layer.tokens, Storage::row_major).routed;
  const ops::ExpertGemms zipped(backend, layer.experts, given, {}, {});
  ASSERT_TRUE(zipped.up.spec.x_zipped && zipped.down.spec.x_zipped);
  for (const GemmProblem& gemm : {given.up, given.down, zipped.up, zipped.down}) {
    const KernelSource source = choose_tactic(gemm, card, {}).tactic.kernel->source();
    EXPECT_TRUE(wanted.contains(kernel_key(source, card.target()))) << gemm.k << ' ' << gemm.spec.x_zipped;
  }
}

}  // namespace
}  // namespace moiety::cuda
