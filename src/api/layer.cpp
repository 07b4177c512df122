#include "src/api/layer.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "src/api/guard.h"
#include "src/api/router.h"
#include "src/api/shard.h"
#include "src/ops/core/shapes.h"

namespace moiety::api {
namespace {

using ops::RoutingSource;

// Every count of few tokens has a plan of its own. Larger ones share one that is under an eighth larger, so
// that there are few enough to prepare them all.
i32 planned_tokens(i32 tokens, i32 top_k) {
  constexpr i32 kFewTokens = 64;
  constexpr i64 kPlansPerDoubling = 8;
  if (tokens <= kFewTokens) return tokens;
  const i64 step = std::bit_floor(static_cast<u32>(tokens)) / kPlansPerDoubling;
  return static_cast<i32>(lesser<i64>(round_up<i64>(tokens, step), kMaxExtent / top_k));
}

void require_tokens(const char* name, i64 tokens, i64 least, i32 top_k) {
  if (tokens < least || tokens > kMaxExtent / top_k) {
    fail(MOIETY_BAD_VALUE, name, " is ", tokens, "; expected ", least, " to ", kMaxExtent / top_k,
         " with a top_k of ", top_k);
  }
}

// The first extent of the first of them that is given and has one.
std::optional<i64> length_of(std::initializer_list<const moiety_tensor*> tensors) {
  for (const moiety_tensor* tensor : tensors) {
    if (tensor != nullptr && tensor->ndim > 0 && tensor->shape != nullptr) return tensor->shape[0];
  }
  return std::nullopt;
}

// A vector as the one row of a matrix.
Tensor as_row(const Tensor& vector) {
  Tensor row = vector;
  row.rank = 2;
  row.shape = {1, vector.shape[0]};
  row.strides = {ops::padded_stride(vector.type, vector.shape[0], kVectorBytes), vector.strides[0]};
  return row;
}

// The dtype of x, with the name of what decides it: the setting, or the first matrix that is not quantized.
Tensor dtype_of(const moiety_layer_config& config) {
  if (const DType given = read_dtype("dtype", config.dtype, DType::none); given != DType::none)
    return {.name = "dtype", .type = given};
  const auto type_of = [](const moiety_weights& w) {
    if (w.separate != nullptr) return kFloats.find(public_dtype(w.separate->stack().type));
    return w.stacked != nullptr ? kFloats.find(w.stacked->dtype) : DType::none;
  };
  for (const auto& [name, w] : std::initializer_list<std::pair<const char*, moiety_weights>>{
           {"w1", config.w1},
           {"w2", config.w2},
           {"router_weight", {config.router_weight}},
           {"shared.w1", {config.shared.w1}},
           {"shared.w2", {config.shared.w2}},
           {"shared.gate", {config.shared.gate}}}) {
    if (type_of(w) != DType::none) return {.name = name, .type = type_of(w)};
  }
  return {.name = "dtype", .type = DType::bf16};
}

// A shard of the experts must say which they are.
void require_placed(const moiety_layer_config& config, i32 local, i64 all, bool all_is_known) {
  const moiety_rank rank = read_rank("expert_parallel", config.expert_parallel);
  if (rank.count > 1 && !all_is_known) {
    fail(MOIETY_BAD_VALUE, "expert_parallel is ", rank.index, " of ", rank.count,
         ", but nothing gives the model's number of experts; expected num_experts");
  }
  if (rank.index > 0 && config.first_expert == 0 && config.expert_map == nullptr && local > 0 &&
      local < all) {
    fail(MOIETY_BAD_VALUE, "expert_parallel is ", rank.index, " of ", rank.count, " and w1 has ", local,
         " of ", all, " experts, but not which; expected first_expert or expert_map");
  }
}

}  // namespace

BoundLayer::BoundLayer(const moiety_layer_config& config)
    : dtype_(dtype_of(config)),
      options_{config.max_workspace_bytes, read_max_sms(config.max_sms), config.batch_invariant != 0} {
  const auto [problem, operands] = check_experts({.w1 = copy_of(config.w1),
                                                  .w2 = copy_of(config.w2),
                                                  .bias1 = config.bias1,
                                                  .bias2 = config.bias2,
                                                  .expert_map = config.expert_map,
                                                  .first_expert = config.first_expert,
                                                  .activation = config.activation,
                                                  .expert_activation = config.expert_activation,
                                                  .weight_on_input = config.weight_on_input,
                                                  .x_scale = config.x_scale,
                                                  .hidden_scale = config.hidden_scale,
                                                  .fast_accumulation = config.fast_accumulation},
                                                 held_, &dtype_, nullptr);
  call_.problem.device = problem.device;
  call_.problem.experts = problem;
  call_.operands.experts = operands;
  read_router(config);
  read_shared_expert(config);

  if (read_rank("expert_parallel", config.expert_parallel).index != 0) call_.problem.shared = {};
  if (read_rank("tensor_parallel", config.tensor_parallel).index != 0) {
    call_.problem.experts.bias2 = call_.problem.shared.bias2 = DType::none;
    call_.operands.experts.bias2 = call_.operands.shared.bias2 = {};
  }
}

moiety_weights BoundLayer::copy_of(moiety_weights given) {
  if (given.separate != nullptr) given.separate = &separate_.emplace_back(*given.separate);
  given.quantized = copy_of(given.quantized);
  return given;
}

const moiety_quantized* BoundLayer::copy_of(const moiety_quantized* given) {
  return given == nullptr ? nullptr : &quantized_.emplace_back(*given);
}

void BoundLayer::read_router(const moiety_layer_config& config) {
  ops::Layer::Problem& problem = call_.problem;
  const Tensor& w1 = held_.first();
  const i64 local_end = lesser<i64>(config.first_expert, kMaxExtent) + problem.experts.experts;
  const std::optional<i64> known =
      config.num_experts != 0 ? config.num_experts
                              : length_of({config.router_weight, config.selection_bias, config.expert_map});
  const i64 count = known.value_or(local_end);
  require_placed(config, problem.experts.experts, count, known.has_value());
  if (config.expert_map == nullptr && (local_end > count || config.first_expert > kMaxExperts)) {
    fail(MOIETY_BAD_VALUE, "w1 has ", problem.experts.experts, " experts from first_expert ",
         config.first_expert, "; expected them to be among the model's ", lesser<i64>(count, kMaxExperts));
  }
  if (count < 1 || count > kMaxExperts) {
    fail(MOIETY_BAD_VALUE, "num_experts, given or implied, is ", count, "; expected 1 to ", kMaxExperts);
  }
  if (config.router_bias != nullptr && config.router_weight == nullptr) {
    fail(MOIETY_BAD_VALUE,
         "router_bias is given, but router_weight is not; expected both, or logits that hold the bias");
  }
  const auto experts = static_cast<i32>(count);
  const Tensor& weight = held_.optional_input("router_weight", config.router_weight, Types::like(dtype_),
                                              {{experts, problem.experts.hidden}, {&w1}});
  const Tensor& bias = held_.optional_input("router_bias", config.router_bias, kFloats, {{experts}});
  const Tensor& selection_bias =
      held_.optional_input("selection_bias", config.selection_bias, kFloats, {{experts}});
  if (config.expert_map != nullptr) read_tensor("expert_map", config.expert_map, kIndices, {{experts}});
  const Router router = api::read_router(config.router, experts);

  has_router_ = config.router_weight != nullptr;
  problem.experts.top_k = router.top_k;
  problem.all_experts = experts;
  if (has_router_) problem.router_storage = storage_of(weight);
  problem.router_bias = bias.type;
  call_.operands.router_weight = weight.matrix();
  call_.operands.router_bias = bias.vector();
  call_.operands.route = {
      .bias = selection_bias.vector(), .bias_type = selection_bias.type, .router = router};
}

void BoundLayer::read_shared_expert(const moiety_layer_config& config) {
  const moiety_shared_expert& given = config.shared;
  const std::array<const void*, 7> parts{given.w1,   given.w2,           given.bias1,       given.bias2,
                                         given.gate, given.quantized_w1, given.quantized_w2};
  if (std::ranges::count(parts, nullptr) == std::ssize(parts)) return;
  if ((config.first_expert != 0 || config.expert_map != nullptr) && config.expert_parallel.count == 0) {
    fail(MOIETY_BAD_VALUE,
         "a shard of the experts has a shared expert, but expert_parallel is not given; "
         "expected its rank, so that only rank 0 adds the shared expert");
  }
  const Activation activation = call_.problem.experts.activation;
  const i32 hidden = call_.problem.experts.hidden;
  const Tensor& model = held_.first();
  const CheckedWeights w1 = held_.one_expert("shared.w1", given.w1, copy_of(given.quantized_w1), &dtype_,
                                             is_gated(activation) ? "2S" : "S", hidden, &model);
  require_pairs(w1.stack, activation);
  const i32 rows = w1.stack.shape[w1.stack.rank - 2];
  const CheckedWeights w2 = held_.one_expert("shared.w2", given.w2, copy_of(given.quantized_w2), &dtype_,
                                             hidden, ops::output_columns(activation, rows), &w1.stack);
  const Tensor& bias1 = held_.optional_input("shared.bias1", given.bias1, kFloats, {{rows}, {&w1.stack}});
  const Tensor& bias2 = held_.optional_input("shared.bias2", given.bias2, kFloats, {{hidden}, {&w2.stack}});
  const Tensor& gate =
      held_.optional_input("shared.gate", given.gate, Types::like(dtype_), {{hidden}, {&model}});

  const bool gated = given.gate != nullptr;
  call_.problem.shared = {.present = true,
                          .gated = gated,
                          .w1_rows = rows,
                          .bias1 = bias1.type,
                          .bias2 = bias2.type,
                          .w1_storage = w1.storage,
                          .w2_storage = w2.storage,
                          .gate_storage = gated ? storage_of(as_row(gate)) : Storage::row_major,
                          .w1_codes = w1.codes,
                          .w2_codes = w2.codes,
                          .w1_form = w1.form,
                          .w2_form = w2.form};
  call_.operands.shared = {.w1 = w1.weights,
                           .w2 = w2.weights,
                           .bias1 = {bias1.data, 0, bias1.strides[0]},
                           .bias2 = {bias2.data, 0, bias2.strides[0]},
                           .activation = call_.operands.experts.activation};
  if (gated) call_.operands.gate = as_row(gate).matrix();
}

RoutingSource BoundLayer::source_of(const moiety_layer_args& args) const {
  if ((args.ids == nullptr) != (args.weights == nullptr)) {
    fail(MOIETY_BAD_VALUE, "only one of ids and weights is given; expected both or neither");
  }
  if (args.ids != nullptr && args.logits != nullptr) {
    fail(MOIETY_BAD_VALUE, "both logits and ids are given; expected at most one");
  }
  if (args.ids != nullptr) return RoutingSource::ids;
  if (args.logits != nullptr) return RoutingSource::logits;
  if (!has_router_)
    fail(MOIETY_BAD_VALUE, "the layer has no router_weight; expected logits, or ids and weights");
  return RoutingSource::router_weight;
}

// Only quantized weights can read an FP8 x.
InputScales BoundLayer::read_fp8_scales(Arguments& read, const moiety_tensor* given, const Tensor& x,
                                        RoutingSource source) const {
  const auto refuse = [&](const char* reader, const char* remedy) {
    fail(MOIETY_BAD_TYPE, "x has dtype ", describe(x.type), ", which ", reader, " cannot read; expected ",
         describe(dtype_.type), ", or ", remedy);
  };
  const ops::Layer::SharedExpert& shared = call_.problem.shared;
  require_quantized_for(x, read.first(), call_.problem.experts.w1_codes);
  if (source == RoutingSource::router_weight) refuse("router_weight", "logits, or ids and weights");
  if (shared.gated) refuse("shared.gate", "a shared expert with no gate");
  if (shared.present && shared.w1_codes == DType::none) refuse("shared.w1", "a quantized shared.w1");
  if (given == nullptr) return call_.operands.experts.x_scales;
  return read_input_scales(read, given, {x, x.type, x.shape[0], x.shape[1]}, false);
}

ops::Layer::Problem BoundLayer::problem_of(RoutingSource source, const Tensor& x, DType weights,
                                           const Tensor& out) const {
  ops::Layer::Problem problem = call_.problem;
  problem.source = source;
  set_batch(problem.experts, x, source == RoutingSource::ids ? weights : DType::fp32, out);
  problem.experts.tokens = planned_tokens(x.shape[0], problem.experts.top_k);
  return problem;
}

Call<ops::Layer> BoundLayer::check(const moiety_layer_args& args, Phase phase) const {
  const RoutingSource source = source_of(args);
  const i32 top_k = call_.problem.experts.top_k;
  const i32 hidden = call_.problem.experts.hidden;
  Arguments read(held_, phase);
  const Tensor& w1 = read.first();
  const Tensor& x = read.input("x", args.x, or_fp8(Types::like(dtype_), args.x), {{"T", hidden}, {&w1}});
  const i32 tokens = x.shape[0];
  require_tokens("the number of x's rows", tokens, 0, top_k);
  if (args.x_scale != nullptr && !is_fp8(x.type)) {
    fail(MOIETY_BAD_VALUE, "x_scale is given, but x has dtype ", describe(x.type),
         "; expected an FP8 x, or a static x_scale among the layer's settings");
  }
  const InputScales x_scales =
      is_fp8(x.type) ? read_fp8_scales(read, args.x_scale, x, source) : call_.operands.experts.x_scales;
  const Tensor& logits = read.optional_input("logits", args.logits, kFloats, {{tokens, all_experts()}, {&x}});
  const Tensor& ids = read.optional_input("ids", args.ids, kIndices, {{tokens, top_k}, {&x}});
  const Tensor& weights = read.optional_input("weights", args.weights, kFloats, {{tokens, top_k}, {&ids}});
  const Tensor& out = read.output("out", args.out, kFloats, dtype_.type, {{tokens, hidden}, {&x}}, &x);

  Call<ops::Layer> call{problem_of(source, x, weights.type, out), call_.operands};
  set_batch(call.operands.experts, x, ids, weights, out);
  if (is_fp8(x.type)) call.problem.experts.x_scales = x_scales.span();
  call.operands.experts.x_scales = x_scales;
  call.operands.route.logits = logits.matrix();
  call.operands.route.logits_type = logits.type;
  return call;
}

std::vector<ops::Layer::Problem> BoundLayer::problems(i64 max_tokens, moiety_dtype out_dtype,
                                                      moiety_dtype weights_dtype) const {
  const ops::FusedMoe::Problem& experts = call_.problem.experts;
  require_tokens("max_tokens", max_tokens, 1, experts.top_k);
  const DType output = read_dtype("out_dtype", out_dtype, experts.input);
  const DType weights = read_dtype("weights_dtype", weights_dtype, DType::fp32);
  std::vector<ops::Layer::Problem> problems;
  for (i32 tokens = 0; tokens <= max_tokens; tokens = planned_tokens(tokens, experts.top_k) + 1) {
    const Tensor x = dense_tensor("x", experts.device, experts.input, {{tokens, experts.hidden}});
    const Tensor out = dense_tensor("out", experts.device, output, {{tokens, experts.hidden}});
    for (const RoutingSource source :
         {RoutingSource::router_weight, RoutingSource::logits, RoutingSource::ids}) {
      if (has_router_ || source != RoutingSource::router_weight)
        problems.push_back(problem_of(source, x, weights, out));
    }
  }
  return problems;
}

Call<ops::Layer> check(const moiety_layer_args& args, Phase phase) {
  return required("layer", args.layer).check(args, phase);
}

}  // namespace moiety::api
