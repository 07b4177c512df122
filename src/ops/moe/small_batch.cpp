#include "src/ops/moe/small_batch.h"

namespace moiety::ops {
namespace {

// It also combines.
SmallBatchProblem down_problem(const MoeProblem& problem, const ChunkGemms& gemms, i32 tokens) {
  SmallBatchProblem down{gemms.down, tokens};
  down.gemm.spec.output = problem.output;
  return down;
}

SmallBatchVerdict judge(const Backend& backend, const MoeProblem& problem, const ChunkGemms& gemms,
                        i32 tokens) {
  if (problem.saves) return {"saves nothing for a backward pass"};
  if (problem.experts.up.static_scale || problem.experts.down.static_scale)
    return {"does not round rows by a static scale"};
  const SmallBatchVerdict up = backend.judge({gemms.up, tokens});
  const SmallBatchVerdict down = backend.judge(down_problem(problem, gemms, tokens));
  return {up.refused.empty() ? down.refused : up.refused, up.seconds_saved + down.seconds_saved};
}

}  // namespace

bool SmallBatchPipeline::is_chosen(const Backend& backend, const MoeProblem& problem,
                                   const MoeOptions& options, const ChunkGemms& gemms, i32 tokens) {
  const auto is_another = [](const std::string& tactic) {
    return !tactic.empty() && tactic != kSmallBatchTactic;
  };
  const bool named = options.up_tactic == kSmallBatchTactic || options.down_tactic == kSmallBatchTactic;
  if (is_another(options.up_tactic) || is_another(options.down_tactic)) {
    if (!named) return false;
    fail(MOIETY_BAD_VALUE, "the tactics are '", options.up_tactic, "' and '", options.down_tactic,
         "'; expected '", kSmallBatchTactic, "' for both GEMMs or for neither");
  }
  const auto [refused, seconds_saved] = judge(backend, problem, gemms, tokens);
  if (named && !refused.empty())
    fail(MOIETY_BAD_VALUE, "tactic '", kSmallBatchTactic, "' cannot run this problem: it ", refused);
  return refused.empty() && (named || seconds_saved > 0);
}

SmallBatchPipeline::SmallBatchPipeline(Steps& steps, const MoeProblem& problem, const ChunkGemms& gemms,
                                       i32 tokens)
    : up_(steps.add("up", steps.backend().small_batch({gemms.up, tokens}))),
      down_(steps.add("down", steps.backend().small_batch(down_problem(problem, gemms, tokens)))) {}

void SmallBatchPipeline::run(const MoeProblem& problem, Chunk& chunk, Stream stream) const {
  chunk.down.out = chunk.out;
  SmallBatchParams up{chunk.up, chunk.slots};
  SmallBatchParams down{chunk.down, chunk.slots, chunk.addend, problem.addend};
  (problem.weight_on_input ? down : up).slots.weights = {};
  up_->run(up, stream);
  down_->run(down, stream);
}

}  // namespace moiety::ops
