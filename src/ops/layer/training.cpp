#include "src/ops/layer/training.h"

#include "src/ops/grouped/grouped_gemm.h"
#include "src/ops/grouped/grouped_sum.h"
#include "src/ops/grouped/grouped_wgrad.h"
#include "src/ops/moe/backward.h"
#include "src/ops/routing/route_backward.h"

namespace moiety::ops {
namespace {

Storage dense(DType type, i32 columns) {
  return i64{columns} * bytes_of(type) % kVectorBytes == 0 ? Storage::row_major : Storage::strided;
}

// A gradient is dense, in its weights' major order.
Storage gradient_storage(const Projection& w, DType type, bool is_buffer) {
  if (is_buffer || w.storage != Storage::column_major) return dense(type, w.k);
  return transposed(dense(type, w.n));
}

ForFactors<DType> types_of(const Lora& lora) {
  ForFactors<DType> types{};
  for (int part = 0; part < kLoraParts; ++part)
    types[part] = {lora.factors[part].a.type, lora.factors[part].b.type};
  return types;
}

// Whether the experts, x and the routing weights each have a gradient decides the kernels.
void plan_experts(const Backend& backend, const MoeProblem& layer, int max_sms) {
  enum class Experts : u8 { frozen, trained, buffered };
  const Projection &up = layer.experts.up, &down = layer.experts.down;
  const Storage rows = dense(layer.input, layer.hidden());
  for (const Experts experts : {Experts::frozen, Experts::trained, Experts::buffered}) {
    const bool adds = experts == Experts::buffered;
    const DType type = adds ? DType::fp32 : layer.input;
    const auto of = [&](const Projection& w) {
      return experts == Experts::frozen || w.quantized() ? DType::none : type;
    };
    for (const DType x : {layer.input, DType::none}) {
      for (const DType weights : {layer.weights, DType::none}) {
        const FusedMoeBackward planned(
            backend,
            {.device = layer.device,
             .layer = layer,
             .dout = layer.input,
             .dout_storage = rows,
             .bias2_storage = down.bias != DType::none ? dense(down.bias, down.n) : Storage{},
             .gradients = {x, of(up), of(down), weights, up.bias, down.bias, types_of(up.lora),
                           types_of(down.lora)},
             .d_x_storage = rows,
             .d_w1_storage = gradient_storage(up, type, adds),
             .d_w2_storage = gradient_storage(down, type, adds),
             .adds_to_d_w1 = adds,
             .adds_to_d_w2 = adds},
            {.max_sms = max_sms});
      }
    }
  }
}

// Through x @ w.T + bias, as GEMMs with one group.
void plan_linear(const Backend& backend, const MoeProblem& layer, const Linear::Weight& weight, int max_sms) {
  const auto& [type, w] = weight;
  const Storage dy = dense(type, w.n);
  const GroupedGemm dx(backend,
                       {layer.device,
                        layer.tokens,
                        {.experts = 1, .n = w.k, .k = w.n, .storage = transposed(w.storage)},
                        {.input = type,
                         .output = layer.input,
                         .activation = Activation::identity,
                         .accumulate = true,
                         .x_storage = dy,
                         .out_storage = dense(layer.input, w.k)}},
                       {.max_sms = max_sms});
  const GroupedWgrad dw(
      backend,
      {layer.device, layer.tokens, 1, w.n, w.k, {type, dy}, {type, dense(type, w.k)}, type, dense(type, w.k)},
      {.max_sms = max_sms});
  if (w.bias == DType::none) return;
  const GroupedSum d_bias(
      backend, {layer.device, layer.tokens, 1, w.n, DType::fp32, DType::fp32, dense(DType::fp32, w.n)},
      {max_sms});
}

}  // namespace

void plan_training(const Backend& backend, Layer::Problem problem, const Layer::Options& options) {
  MoeProblem& layer = problem.block;
  layer.saves = true;
  layer.preactivation_storage = dense(layer.input, layer.experts.up.n);
  layer.shared_preactivation_storage = dense(layer.input, layer.shared.up.n);
  problem.logits_storage = dense(DType::fp32, layer.all_experts);
  const Layer forward(backend, problem, {0, options.max_sms, options.batch_invariant});

  plan_experts(backend, layer, options.max_sms);
  if (layer.routes) {
    const RouteBackward d_logits(backend, {layer.device, layer.tokens, layer.all_experts, DType::fp32},
                                 {options.max_sms});
  }
  if (problem.source == RoutingSource::router_weight)
    plan_linear(backend, layer, problem.router, options.max_sms);
  if (!layer.has_shared()) return;

  MoeProblem shared = layer;
  shared.experts = layer.shared;
  shared.experts.up.may_quantize &= layer.experts.up.may_quantize;
  shared.experts.down.may_quantize &= layer.experts.up.may_quantize;
  shared.top_k = 1;
  shared.weights = DType::fp32;
  shared.weight_on_input = false;
  shared.preactivation_storage = layer.shared_preactivation_storage;
  plan_experts(backend, shared, options.max_sms);
  if (layer.gate == DType::none) return;
  const Projection gate{.experts = 1, .n = 1, .k = layer.hidden(), .storage = Storage::strided};
  plan_linear(backend, layer, {layer.gate, gate}, options.max_sms);
}

}  // namespace moiety::ops
