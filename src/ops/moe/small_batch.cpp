#include "src/ops/moe/small_batch.h"

namespace moiety::ops {
namespace {

UpAndDown<SmallBatchProblem> problems_of(const MoeProblem& problem, const ChunkGemms& gemms, i32 tokens) {
  const FeedForward &routed = problem.experts, &shared = problem.shared;
  SmallBatchProblem up{.gemm = OrderedInput::in_order(routed.up, gemms.routed.up),
                       .tokens = tokens,
                       .router_experts = problem.router_experts(),
                       .sorted_up = {routed.up.form.sorted, shared.up.form.sorted},
                       .sorted_down = {routed.down.form.sorted, shared.down.form.sorted},
                       .x_columns = problem.hidden()};
  SmallBatchProblem down{.gemm = OrderedInput::in_order(routed.down, gemms.routed.down), .tokens = tokens};
  down.gemm.spec.output = problem.output;  // it also combines
  if (gemms.shared) {
    up.shared = OrderedInput::in_order(shared.up, gemms.shared->up);
    up.gate = problem.gate_spec();
    down.shared = OrderedInput::in_order(shared.down, gemms.shared->down);
    down.shared->spec.output = problem.output;
  }
  return {up, down};
}

void take_depths(const FeedForward& experts, UpAndDown<GemmParams>& gemms) {
  gemms.up.k = experts.up.depth();
  gemms.down.k = experts.down.depth();
}

bool is_block_scaled(const Backend& backend, const FeedForward& experts,
                     const UpAndDown<GemmProblem>& gemms) {
  return RecodedInput::block_scaled(backend, experts.up, gemms.up, {}) ||
         RecodedInput::block_scaled(backend, experts.down, gemms.down, {});
}

Verdict judge(const Backend& backend, const MoeProblem& problem, const ChunkGemms& gemms,
              const ChunkScratch& scratch, i32 tokens) {
  if (problem.saves) return {"saves nothing for a backward pass"};
  if (problem.experts.has_lora()) return {"takes no adapters"};
  for (const FeedForward* experts : {&problem.experts, &problem.shared}) {
    if (experts->up.static_scale || experts->down.static_scale)
      return {"does not round rows by a static scale"};
  }
  if (gemms.routed.up.batch_invariant && problem.weight_on_input && problem.experts.up.bias != DType::none)
    return {"is not batch-invariant with both a bias and weights on the input"};
  if (gemms.routed.up.batch_invariant &&
      (is_block_scaled(backend, problem.experts, gemms.routed) ||
       (gemms.shared && is_block_scaled(backend, problem.shared, *gemms.shared))))
    return {"is not batch-invariant with a precision to which larger batches are quantized"};
  const auto problems = problems_of(problem, gemms, tokens);
  const Verdict up = backend.judge(problems.up), down = backend.judge(problems.down);
  if (!up.refused.empty() || !down.refused.empty()) return up.refused.empty() ? down : up;
  if (scratch.slab_columns < problem.hidden()) return {"takes all its columns at once"};
  return {.seconds_saved = up.seconds_saved + down.seconds_saved};
}

}  // namespace

bool SmallBatchPipeline::is_chosen(const Backend& backend, const MoeProblem& problem,
                                   const MoeOptions& options, const ChunkGemms& gemms,
                                   const ChunkScratch& scratch, i32 tokens) {
  const auto is_another = [](const std::string& tactic) {
    return !tactic.empty() && tactic != kSmallBatchTactic;
  };
  const bool named = options.up_tactic == kSmallBatchTactic || options.down_tactic == kSmallBatchTactic;
  if (is_another(options.up_tactic) || is_another(options.down_tactic)) {
    if (!named) return false;
    fail(MOIETY_BAD_VALUE, "the tactics are '", options.up_tactic, "' and '", options.down_tactic,
         "'; expected '", kSmallBatchTactic, "' for both GEMMs or for neither");
  }
  const auto [refused, seconds_saved] = judge(backend, problem, gemms, scratch, tokens);
  if (named && !refused.empty())
    fail(MOIETY_BAD_VALUE, "tactic '", kSmallBatchTactic, "' cannot run this problem: it ", refused);
  return refused.empty() && (named || seconds_saved > 0);
}

SmallBatchPipeline::SmallBatchPipeline(Steps& steps, const MoeProblem& problem, const ChunkGemms& gemms,
                                       i32 tokens) {
  const auto [up, down] = problems_of(problem, gemms, tokens);
  steps_ = {steps.add("up", steps.backend().small_batch(up)),
            steps.add("down", steps.backend().small_batch(down))};
}

void SmallBatchPipeline::run(const MoeProblem& problem, Chunk& chunk, Stream stream) const {
  take_depths(problem.experts, chunk.routed);
  take_depths(problem.shared, chunk.shared);
  steps_.up->run({.gemms = {chunk.routed.up, chunk.shared.up},
                  .slots = chunk.slots,
                  .weighted = problem.weight_on_input,
                  .route = chunk.route,
                  .gate = chunk.gate,
                  .down_orders = {chunk.routed.down.w_scales.order, chunk.shared.down.w_scales.order}},
                 stream);
  steps_.down->run({{chunk.routed.down, chunk.shared.down},
                    chunk.slots,
                    !problem.weight_on_input,
                    chunk.route,
                    chunk.gate,
                    chunk.out},
                   stream);
}

}  // namespace moiety::ops
