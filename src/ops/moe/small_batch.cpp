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

SlotLoraProblem lora_problem_of(const FeedForward& experts, const GemmProblem& up) {
  const Lora &lora1 = experts.up.lora, &lora2 = experts.down.lora;
  return {.up = up.spec,
          .spec = {lora1.spec(Side::a), lora1.spec(Side::b), lora2.spec(Side::a), lora2.spec(Side::b)},
          .slots = up.rows,
          .hidden = experts.hidden(),
          .intermediate = experts.intermediate(),
          .up_rank = std::ranges::max(lora1.ranks),
          .down_rank = std::ranges::max(lora2.ranks),
          .max_sms = up.max_sms};
}

LoraParams params_of(const Lora& lora, const Lora::Operands& factors, Side side,
                     const IndexVector& adapters) {
  return LoraRun{.lora = lora, .factors = factors, .adapters = adapters}.params(side, factors);
}

bool takes_precision(const Backend& backend, const FeedForward& experts,
                     const UpAndDown<GemmProblem>& gemms) {
  return RecodedInput::in_precision(backend, experts.up, gemms.up, {}) ||
         RecodedInput::in_precision(backend, experts.down, gemms.down, {});
}

Verdict judge(const Backend& backend, const MoeProblem& problem, const ChunkGemms& gemms,
              const ChunkScratch& scratch, i32 tokens) {
  if (problem.saves) return {"saves nothing for a backward pass"};
  if (problem.experts.has_lora() && (problem.experts.up.form.sorted || problem.experts.down.form.sorted))
    return {"takes no adapters beside weights in act-order"};
  for (const FeedForward* experts : {&problem.experts, &problem.shared}) {
    if (experts->up.static_scale || experts->down.static_scale)
      return {"does not round rows by a static scale"};
    // An Fp8Image keeps its recipe there.
    if (experts->up.fp8_copy == Fp8Recipe::micro || experts->down.fp8_copy == Fp8Recipe::micro)
      return {"cannot decode an MXFP8 copy, which lacks the bounds of packed weights"};
  }
  if (gemms.routed.up.batch_invariant && problem.weight_on_input && problem.experts.up.bias != DType::none)
    return {"is not batch-invariant with both a bias and weights on the input"};
  if (gemms.routed.up.batch_invariant &&
      (takes_precision(backend, problem.experts, gemms.routed) ||
       (gemms.shared && takes_precision(backend, problem.shared, *gemms.shared))))
    return {"is not batch-invariant with a precision to which larger batches are quantized"};
  const auto problems = problems_of(problem, gemms, tokens);
  const Verdict up = backend.judge(problems.up), down = backend.judge(problems.down);
  if (!up.refused.empty() || !down.refused.empty()) return up.refused.empty() ? down : up;
  if (scratch.slab_columns < problem.hidden()) return {"takes all its columns at once"};
  const Verdict lora = problem.experts.has_lora()
                           ? backend.judge(lora_problem_of(problem.experts, gemms.routed.up))
                           : Verdict{};
  return {.seconds_saved = up.seconds_saved + lora.seconds_saved + down.seconds_saved};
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
  steps_.up = steps.add("up", steps.backend().small_batch(up));
  if (problem.experts.has_lora())
    lora_ = steps.add("adapters", steps.backend().slot_lora(lora_problem_of(problem.experts, up.gemm)));
  steps_.down = steps.add("down", steps.backend().small_batch(down));
}

void SmallBatchPipeline::run(const MoeProblem& problem, Chunk& chunk, const ChunkScratch& scratch,
                             std::byte* workspace, Stream stream) const {
  const FeedForward& experts = problem.experts;
  if (lora_ != nullptr) {
    chunk.routed.up.preactivation = {scratch.preactivation.in(workspace), experts.up.n, 1};
    chunk.routed.down.row_bias = {scratch.lora_products.in(workspace),
                                  greater(experts.up.n, experts.hidden()), 1};
  }
  take_depths(problem.experts, chunk.routed);
  take_depths(problem.shared, chunk.shared);
  steps_.up->run({.gemms = {chunk.routed.up, chunk.shared.up},
                  .slots = chunk.slots,
                  .weighted = problem.weight_on_input,
                  .route = chunk.route,
                  .gate = chunk.gate,
                  .down_orders = {chunk.routed.down.w_scales.order, chunk.shared.down.w_scales.order}},
                 stream);
  if (lora_ != nullptr) {
    const Lora::Operands &lora1 = chunk.experts.up.lora, &lora2 = chunk.experts.down.lora;
    lora_->run({.up = chunk.routed.up,
                .slots = chunk.slots,
                .weight_on_input = problem.weight_on_input,
                .up_a = params_of(experts.up.lora, lora1, Side::a, chunk.adapters),
                .up_b = params_of(experts.up.lora, lora1, Side::b, chunk.adapters),
                .down_a = params_of(experts.down.lora, lora2, Side::a, chunk.adapters),
                .down_b = params_of(experts.down.lora, lora2, Side::b, chunk.adapters),
                .products = chunk.routed.down.row_bias},
               stream);
  }
  steps_.down->run({{chunk.routed.down, chunk.shared.down},
                    chunk.slots,
                    !problem.weight_on_input,
                    chunk.route,
                    chunk.gate,
                    chunk.out},
                   stream);
}

}  // namespace moiety::ops
