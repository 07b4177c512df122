#include "src/ops/moe/layer.h"

#include "src/backend/profile_backend.h"
#include "src/ops/core/chunks.h"
#include "src/ops/core/shapes.h"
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

// Rows in the workspace are Storage::row_major.
Matrix aligned_rows(void* data, DType type, i32 columns) {
  return {data, padded_stride(type, columns, kVectorBytes), 1};
}
size_t aligned_elements(DType type, i32 rows, i32 columns) {
  return rows * padded_stride(type, columns, kVectorBytes);
}

// An expert's output is rounded to x's dtype in any case. A gate's product is not rounded again.
DType shared_output(const Layer::Problem& p) {
  if (!p.shared.present) return DType::none;
  return p.shared.gated ? DType::fp32 : p.experts.input;
}

FusedMoe::Options uncapped(const Layer::Options& options) {
  return {.max_sms = options.max_sms, .batch_invariant = options.batch_invariant};
}

FusedMoe::Problem routed_problem(const Layer::Problem& p, i32 tokens) {
  FusedMoe::Problem routed = p.experts;
  routed.tokens = tokens;
  routed.addend = shared_output(p);
  return routed;
}

// One expert that every token takes.
FusedMoe::Problem shared_problem(const Layer::Problem& p, i32 tokens) {
  return {.device = p.device,
          .tokens = tokens,
          .top_k = 1,
          .experts = 1,
          .hidden = p.experts.hidden,
          .w1_rows = p.shared.w1_rows,
          .input = p.experts.input,
          .output = shared_output(p),
          .weights = DType::fp32,
          .bias1 = p.shared.bias1,
          .bias2 = p.shared.bias2,
          .activation = p.experts.activation,
          .layout = p.experts.layout,
          .x_storage = p.experts.x_storage,
          .w1_storage = p.shared.w1_storage,
          .w2_storage = p.shared.w2_storage,
          .out_storage = Storage::row_major,
          .x_codes = p.experts.x_codes,
          .w1_codes = p.shared.w1_codes,
          .w2_codes = p.shared.w2_codes,
          .w1_form = p.shared.w1_form,
          .w2_form = p.shared.w2_form,
          .x_scales = p.experts.x_scales,
          .fast_accumulation = p.experts.fast_accumulation};
}

}  // namespace

Layer::Chooser::Chooser(const Backend& backend, const Route::Problem& route,
                        const std::optional<Linear::Problem>& linear, const Options& options,
                        WorkspaceLayout& layout)
    : route_(backend, route, {options.max_sms}),
      logits_(layout.reserve<float>(linear ? aligned_elements(DType::fp32, route.tokens, route.experts) : 0)),
      weights_(layout.reserve<float>(static_cast<size_t>(route.tokens) * route.top_k)),
      ids_(layout.reserve<i32>(static_cast<size_t>(route.tokens) * route.top_k)) {
  if (linear) linear_.emplace(backend, *linear, Linear::Options{options.max_sms, options.batch_invariant});
}

RouteParams Layer::Chooser::run(Linear::Operands linear, RouteParams route, std::byte* workspace,
                                const moiety_launch& launch) const {
  if (linear_) {
    linear.out = route.logits = aligned_rows(logits_.in(workspace), DType::fp32, route.router.experts);
    route.logits_type = DType::fp32;
    linear_->run(linear, launch);
  }
  route.tokens = linear.tokens;
  route.ids = {ids_.in(workspace), route.router.top_k, 1};
  route.weights = {weights_.in(workspace), route.router.top_k, 1};
  route_.run(route, launch);
  return route;
}

void Layer::Parts::each(const auto& visit) const {
  const auto visit_chooser = [&](const char* name, const std::optional<Chooser>& chooser) {
    if (!chooser) return;
    if (const std::optional<Linear>& linear = chooser->linear()) visit(name, *linear);
    visit(name, chooser->route());
  };
  visit_chooser("gate ", gate);
  if (shared) visit("shared ", *shared);
  visit_chooser("router ", router);
  visit("", experts);
}

Layer::Parts::Parts(const Backend& backend, const Problem& problem, const Options& options, i32 chunk_tokens)
    : tokens(chunk_tokens), experts(backend, routed_problem(problem, tokens), uncapped(options)) {
  const FusedMoe::Problem& routed = experts.problem();
  const auto linear = [&](i32 n, DType bias, Storage w) {
    return Linear::Problem{tokens,           n, routed.hidden,     routed.input, bias,
                           routed.x_storage, w, Storage::row_major};
  };

  WorkspaceLayout layout;
  if (problem.shared.gated) {
    gate.emplace(backend, Route::Problem{problem.device, tokens, 1, 1},
                 linear(1, DType::none, problem.shared.gate_storage), options, layout);
  }
  if (problem.shared.present) {
    shared.emplace(backend, shared_problem(problem, tokens), uncapped(options));
    shared_out = layout.reserve<std::byte>(aligned_elements(routed.addend, tokens, routed.hidden) *
                                           bytes_of(routed.addend));
  }
  if (problem.source != RoutingSource::ids) {
    std::optional<Linear::Problem> logits;
    if (problem.source == RoutingSource::router_weight)
      logits = linear(problem.all_experts, problem.router_bias, problem.router_storage);
    router.emplace(backend, Route::Problem{problem.device, tokens, problem.all_experts, routed.top_k}, logits,
                   options, layout);
  }

  size_t most = 0;
  each([&](const char*, const Plan& plan) { most = greater(most, plan.workspace_bytes()); });
  rest = layout.reserve<std::byte>(most);
  bytes = tokens == 0 ? 0 : layout.bytes();
}

// A chunk needs the same workspace on every back end, so one that compiles nothing can size it.
i32 Layer::chunk_tokens(const Problem& problem, const Options& options) {
  if (options.max_workspace_bytes == 0) return problem.experts.tokens;
  const ProfileBackend sizer(named_profiles().front());
  return fitting_tokens(problem.experts.tokens, options.max_workspace_bytes,
                        [&](i32 tokens) { return Parts(sizer, problem, options, tokens).bytes; });
}

Layer::Layer(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      parts_(backend, problem, options, chunk_tokens(problem, options)) {
  parts_.each([&](const char* name, const Plan& plan) { include(name, plan); });
  const FusedMoe::Problem& experts = problem.experts;
  const i64 chunks = experts.tokens == 0 ? 1 : ceil_div<i64>(experts.tokens, parts_.tokens);
  load({{experts.output, {experts.tokens, experts.hidden}}}, parts_.bytes, static_cast<i32>(chunks));
}

void Layer::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.experts.tokens == 0 || problem_.experts.hidden == 0) return;
  const moiety_launch rest{launch.stream, parts_.rest.in(workspace),
                           workspace_bytes() - kWorkspaceAlignment - parts_.rest.offset};
  for (i64 first = 0; first < operands.experts.tokens; first += parts_.tokens) {
    run_chunk(operands, static_cast<i32>(first), workspace, rest);
  }
}

// Only the last part writes out, when all the others have read their tokens of x. So out may be x.
void Layer::run_chunk(const Operands& operands, i32 first, std::byte* workspace,
                      const moiety_launch& rest) const {
  const FusedMoe::Problem& p = problem_.experts;
  FusedMoe::Operands experts = operands.experts;
  experts.tokens = lesser(parts_.tokens, experts.tokens - first);
  experts.x = rows_from(first, experts.x, p.x_type());
  experts.x_scales.values = rows_from(first, experts.x_scales.values, experts.x_scales.type);
  experts.ids = rows_from(first, experts.ids, experts.ids.type);
  experts.weights = rows_from(first, experts.weights, p.weights);
  experts.out = rows_from(first, experts.out, p.output);

  if (parts_.shared) {
    FusedMoe::Operands shared = operands.shared;
    shared.tokens = experts.tokens;
    shared.x = experts.x;
    if (p.x_codes != DType::none) shared.x_scales = experts.x_scales;  // a static one is not meant for it
    shared.out = experts.addend =
        aligned_rows(parts_.shared_out.in(workspace), shared_output(problem_), p.hidden);
    if (parts_.gate) {
      const Linear::Operands linear{.tokens = experts.tokens, .x = experts.x, .w = operands.gate};
      shared.weights = parts_.gate->run(linear, {.router = kSigmoidGate}, workspace, rest).weights;
    }
    parts_.shared->run(shared, rest);
  }
  if (parts_.router) {
    const Linear::Operands linear{
        .tokens = experts.tokens, .x = experts.x, .w = operands.router_weight, .bias = operands.router_bias};
    RouteParams route = operands.route;
    route.logits = rows_from(first, route.logits, route.logits_type);
    route = parts_.router->run(linear, route, workspace, rest);
    experts.ids = {route.ids.data, route.ids.row_stride, route.ids.column_stride, DType::int32};
    experts.weights = route.weights;
  }
  parts_.experts.run(experts, rest);
}

}  // namespace moiety::ops
