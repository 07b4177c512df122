#include "src/ops/layer/layer.h"

#include "src/backend/profile_backend.h"
#include "src/plan/profiles.h"

namespace moiety::ops {
namespace {

MoeProblem with_tokens(MoeProblem problem, i32 tokens) {
  problem.tokens = tokens;
  return problem;
}

bool has_router(const Layer::Problem& layer) { return layer.source == RoutingSource::router_weight; }

// The chunk fits in what the cap leaves. The block is told, since it may want more for FP8 weights.
MoeOptions block_options(const Layer::Options& options, i32 tokens, size_t bytes_taken) {
  const size_t cap = tokens == 0 ? 0 : options.max_workspace_bytes;
  return {.max_workspace_bytes = cap == 0 ? 0 : cap - bytes_taken - kWorkspaceAlignment,
          .max_sms = options.max_sms,
          .batch_invariant = options.batch_invariant};
}

// In the order of moiety_layer_args. What the layer has no part for has no dimensions.
std::vector<Output> outputs_of(const Layer::Problem& layer) {
  const MoeProblem& p = layer.block;
  const i64 tokens = p.tokens;
  std::vector<Output> outputs{{p.output, {tokens, p.hidden()}}};
  if (!p.saves) return outputs;
  const auto add = [&](bool exists, DType type, i64 rows, i64 columns) {
    outputs.push_back(exists ? Output{type, {rows, columns}} : Output{});
  };
  add(true, p.input, tokens * p.top_k, p.experts.up.n);
  add(p.has_shared(), p.input, tokens, p.shared.up.n);
  add(p.gate != DType::none, DType::fp32, tokens, 1);
  add(has_router(layer), DType::fp32, tokens, p.all_experts);
  add(p.routes, DType::int32, tokens, p.top_k);
  add(p.routes, DType::fp32, tokens, p.top_k);
  return outputs;
}

}  // namespace

Layer::Parts::Parts(const Backend& backend, const Problem& problem, const Options& options, i32 chunk_tokens)
    : tokens(chunk_tokens),
      logits(has_router(problem)
                 ? layout.reserve<float>(aligned_elements(DType::fp32, tokens, problem.block.all_experts))
                 : Part<float>{}),
      tickets(has_router(problem) ? layout.reserve<u32>(kSortTickets) : Part<u32>{}),
      block(backend, with_tokens(problem.block, tokens), block_options(options, tokens, layout.end())) {
  const MoeProblem& p = problem.block;
  if (has_router(problem)) {
    router.emplace(backend,
                   Linear::Problem{tokens, problem.router, p.input, p.x_storage, problem.logits_storage},
                   Linear::Options{options.max_sms, options.batch_invariant});
  }
  rest = layout.reserve<std::byte>(greater(block.workspace_bytes(), router ? router->workspace_bytes() : 0));
  bytes = tokens == 0 ? 0 : layout.bytes();
}

// No back end needs more workspace for a chunk than the oldest card does, whose profile compiles nothing. Its
// own card may need less, so that is asked about the whole batch.
i32 Layer::tokens_at_once(const Backend& backend, const Problem& problem, const Options& options) {
  const MoeProblem& p = problem.block;
  if (options.max_workspace_bytes == 0) return p.tokens;
  const auto bytes_on = [&](const DeviceProfile& card, i32 tokens) {
    return Parts(ProfileBackend(card), problem, {0, options.max_sms, options.batch_invariant}, tokens).bytes;
  };
  return chunk_tokens(p.tokens, p.saves, options.max_workspace_bytes, [&](i32 tokens) {
    const size_t most = bytes_on(named_profiles().front(), tokens);
    const bool asks = backend.card() != nullptr && tokens == p.tokens && most > options.max_workspace_bytes;
    return asks ? lesser(most, bytes_on(*backend.card(), tokens)) : most;
  });
}

Layer::Layer(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      parts_(backend, problem, options, tokens_at_once(backend, problem, options)) {
  if (parts_.router) include("router ", *parts_.router);
  include("", parts_.block);
  load(outputs_of(problem), parts_.bytes, count_chunks(problem.block.tokens, parts_.tokens));
}

void Layer::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.block.tokens == 0 || problem_.block.writes_nothing()) return;
  const moiety_launch rest{launch.stream, parts_.rest.in(workspace),
                           workspace_bytes() - kWorkspaceAlignment - parts_.rest.offset};
  for (i64 first = 0; first < operands.block.tokens; first += parts_.tokens) {
    run_chunk(operands, static_cast<i32>(first), workspace, rest);
  }
}

// Only the last part writes out, when the router has read its tokens of x. So out may be x.
void Layer::run_chunk(const Operands& operands, i32 first, std::byte* workspace,
                      const moiety_launch& rest) const {
  const MoeProblem& p = problem_.block;
  MoeOperands block = operands.block.part(p, first, lesser(parts_.tokens, operands.block.tokens - first));
  if (parts_.router) {
    block.route.logits = operands.saved_logits.data != nullptr
                             ? operands.saved_logits
                             : aligned_rows(parts_.logits.in(workspace), DType::fp32, p.all_experts);
    block.route.logits_type = DType::fp32;
    block.tickets = parts_.tickets.in(workspace);
    parts_.router->run({block.tokens, block.x, operands.router, block.route.logits, block.tickets}, rest);
  }
  parts_.block.run(block, rest);
}

}  // namespace moiety::ops
