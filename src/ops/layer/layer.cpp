#include "src/ops/layer/layer.h"

#include "src/backend/profile_backend.h"
#include "src/plan/profiles.h"

namespace moiety::ops {
namespace {

constexpr Router kSigmoidGate{.experts = 1,
                              .top_k = 1,
                              .groups = 1,
                              .group_size = 1,
                              .top_groups = 1,
                              .score = Score::sigmoid,
                              .renormalize = false,
                              .scale = 1};

// An expert's output is rounded to x's dtype in any case. A gate's product is not rounded again.
DType shared_output(const Layer::Problem& p) {
  if (!p.has_shared()) return DType::none;
  return p.gate.present() ? DType::fp32 : p.routed.input;
}

MoeOptions uncapped(const Layer::Options& options) {
  return {.max_sms = options.max_sms, .batch_invariant = options.batch_invariant};
}

MoeProblem routed_problem(const Layer::Problem& p, i32 tokens) {
  MoeProblem routed = p.routed;
  routed.tokens = tokens;
  routed.addend = shared_output(p);
  return routed;
}

// One expert that every token takes.
MoeProblem shared_problem(const Layer::Problem& p, i32 tokens) {
  return {.device = p.device,
          .tokens = tokens,
          .top_k = 1,
          .experts = p.shared,
          .x_codes = p.routed.x_codes,
          .input = p.routed.input,
          .output = shared_output(p),
          .weights = DType::fp32,
          .x_storage = p.routed.x_storage,
          .out_storage = Storage::row_major,
          .saves = p.routed.saves,
          .preactivation_storage = p.shared_preactivation_storage};
}

// In the order of moiety_layer_args. What the layer has no part for has no dimensions.
std::vector<Output> outputs_of(const Layer::Problem& p) {
  const MoeProblem& routed = p.routed;
  const i64 tokens = routed.tokens;
  std::vector<Output> outputs{{routed.output, {tokens, routed.hidden()}}};
  if (!routed.saves) return outputs;
  const auto add = [&](bool exists, DType type, i64 rows, i64 columns) {
    outputs.push_back(exists ? Output{type, {rows, columns}} : Output{});
  };
  add(true, routed.input, tokens * routed.top_k, routed.experts.up.n);
  add(p.has_shared(), routed.input, tokens, p.shared.up.n);
  add(p.gate.present(), DType::fp32, tokens, 1);
  add(p.source == RoutingSource::router_weight, DType::fp32, tokens, p.all_experts);
  add(p.source != RoutingSource::ids, DType::int32, tokens, routed.top_k);
  add(p.source != RoutingSource::ids, DType::fp32, tokens, routed.top_k);
  return outputs;
}

}  // namespace

void Layer::Parts::each(const auto& visit) const {
  if (gate) gate->each([&](const Plan& plan) { visit("gate ", plan); });
  if (shared) visit("shared ", *shared);
  if (router) router->each([&](const Plan& plan) { visit("router ", plan); });
  visit("", routed);
}

Layer::Parts::Parts(const Backend& backend, const Problem& problem, const Options& options, i32 chunk_tokens)
    : tokens(chunk_tokens), routed(backend, routed_problem(problem, tokens), uncapped(options)) {
  const MoeProblem& p = routed.problem();
  const Linear::Options choosing{options.max_sms, options.batch_invariant};
  WorkspaceLayout layout;
  if (problem.gate.present()) {
    gate.emplace(backend, Route::Problem{problem.device, tokens, 1, 1},
                 Linear::Problem{tokens, problem.gate, p.input, p.x_storage, Storage::row_major}, choosing,
                 layout);
  }
  if (problem.has_shared()) {
    shared.emplace(backend, shared_problem(problem, tokens), uncapped(options));
    shared_out =
        layout.reserve<std::byte>(aligned_elements(p.addend, tokens, p.hidden()) * bytes_of(p.addend));
  }
  if (problem.source != RoutingSource::ids) {
    std::optional<Linear::Problem> logits;
    if (problem.source == RoutingSource::router_weight)
      logits = {tokens, problem.router, p.input, p.x_storage, problem.logits_storage};
    router.emplace(backend, Route::Problem{problem.device, tokens, problem.all_experts, p.top_k}, logits,
                   choosing, layout);
  }

  size_t most = 0;
  each([&](const char*, const Plan& plan) { most = greater(most, plan.workspace_bytes()); });
  rest = layout.reserve<std::byte>(most);
  bytes = tokens == 0 ? 0 : layout.bytes();
}

// A chunk needs the same workspace on every back end, so one that compiles nothing can size it.
i32 Layer::tokens_at_once(const Problem& problem, const Options& options) {
  if (options.max_workspace_bytes == 0) return problem.routed.tokens;
  const ProfileBackend sizer(named_profiles().front());
  return chunk_tokens(problem.routed.tokens, problem.routed.saves, options.max_workspace_bytes,
                      [&](i32 tokens) { return Parts(sizer, problem, options, tokens).bytes; });
}

Layer::Layer(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      parts_(backend, problem, options, tokens_at_once(problem, options)) {
  parts_.each([&](const char* name, const Plan& plan) { include(name, plan); });
  load(outputs_of(problem), parts_.bytes, count_chunks(problem.routed.tokens, parts_.tokens));
}

void Layer::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.routed.tokens == 0 || problem_.routed.writes_nothing()) return;
  const moiety_launch rest{launch.stream, parts_.rest.in(workspace),
                           workspace_bytes() - kWorkspaceAlignment - parts_.rest.offset};
  for (i64 first = 0; first < operands.routed.tokens; first += parts_.tokens) {
    run_chunk(operands, static_cast<i32>(first), workspace, rest);
  }
}

// Only the last part writes out, when all the others have read their tokens of x. So out may be x.
void Layer::run_chunk(const Operands& operands, i32 first, std::byte* workspace,
                      const moiety_launch& rest) const {
  const MoeProblem& p = problem_.routed;
  const i32 tokens = lesser(parts_.tokens, operands.routed.tokens - first);
  MoeOperands routed = operands.routed.part(p, first, tokens);

  if (parts_.shared) {
    routed.addend = aligned_rows(parts_.shared_out.in(workspace), shared_output(problem_), p.hidden());
    MoeOperands shared{.tokens = tokens,
                       .x = routed.x,
                       .experts = operands.shared,
                       .out = routed.addend,
                       .preactivation = operands.shared_preactivation};
    if (p.x_codes != DType::none) shared.experts.up.input_scales = routed.experts.up.input_scales;
    if (parts_.gate) {
      shared.weights = parts_.gate
                           ->run({tokens, routed.x, operands.gate}, {.router = kSigmoidGate},
                                 {.weights = operands.saved_gate}, workspace, rest)
                           .weights;
    }
    parts_.shared->run(shared, rest);
  }

  if (parts_.router) {
    RouteParams route = operands.route;
    route.logits = rows_from(first, route.logits, route.logits_type);
    route = parts_.router->run({tokens, routed.x, operands.router}, route, operands.saved_routing, workspace,
                               rest);
    routed.ids = {route.ids.data, route.ids.row_stride, route.ids.column_stride, DType::int32};
    routed.weights = route.weights;
  }
  parts_.routed.run(routed, rest);
}

}  // namespace moiety::ops
