#include "src/api/check_backward.h"

#include <bit>

#include "src/api/router.h"

namespace moiety::api {
namespace {

void require_bits(const char* name, i64 given, i64 allowed, const char* expected) {
  if ((given & ~allowed) != 0) fail(MOIETY_BAD_VALUE, name, " is ", given, "; expected ", expected);
}

// If it was left null while planning, it is dense in the order that `column_major` says.
Storage weight_gradient_storage(const Tensor& gradient, bool column_major) {
  const auto [experts, n, k] = gradient.shape;
  if (gradient.type == DType::none) return {};
  if (!column_major || gradient.data != nullptr || gradient.empty() || n == 1 || k == 1)
    return storage_of(gradient);
  const Tensor stored = dense_tensor(gradient.name, gradient.device, gradient.type, {{experts, k, n}});
  return storage_of(stored) == Storage::row_major ? Storage::column_major : Storage::strided;
}

// The gradients of one projection's adapter.
struct LoraGradients {
  ops::ForFactors<DType> types{};
  ops::Lora::Operands operands{};

  // Of the factors of `part`, if they are `meant`. Bits 0 and 1 of `needs` stand for a and b.
  void read_part(Arguments& read, const ops::Lora& lora, int part, bool meant, ops::Sides<const char*> names,
                 const moiety_lora_gradients& given, i32 needs) {
    const auto gradient = [&](ops::Side side, const moiety_tensor* tensor, bool needed) -> const Tensor& {
      const char* const name = names[side];
      const DType usual = meant ? lora.factors[part][side].type : DType::none;
      if (usual == DType::none && tensor != nullptr)
        fail(MOIETY_BAD_VALUE, name, " is given, but ", name + 2, " is absent; expected none");
      if (usual == DType::none || (tensor == nullptr && !needed)) return Arguments::kAbsent;
      const std::vector<i64> shape = lora.shape(part, side);
      const auto extent = [&](size_t from_end) { return static_cast<i32>(shape[shape.size() - from_end]); };
      return lora.stacked
                 ? read.output(name, tensor, kFloats, usual, {{lora.count, extent(3), extent(2), extent(1)}})
                 : read.output(name, tensor, kFloats, usual, {{extent(3), extent(2), extent(1)}});
    };
    const Tensor& a = gradient(ops::Side::a, given.a, (needs & 1) != 0);
    const Tensor& b = gradient(ops::Side::b, given.b, (needs & 2) != 0);
    if (!meant) return;
    types[part] = {a.type, b.type};
    operands[part] = {factor_of(a, ops::Side::a, lora, part), factor_of(b, ops::Side::b, lora, part)};
  }
};

std::pair<LoraGradients, LoraGradients> read_lora_gradients(Arguments& read,
                                                            const moiety_fused_moe_backward_args& args,
                                                            const ops::FeedForward& experts) {
  const ops::Lora &up = experts.up.lora, &down = experts.down.lora;
  const i32 needs = args.needs >> std::countr_zero(u32{MOIETY_D_LORA1});
  LoraGradients lora1, lora2;
  lora1.read_part(read, up, 0, !up.split, {"d_lora1.a", "d_lora1.b"}, args.d_lora1, needs);
  lora1.read_part(read, up, 0, up.split, {"d_lora1.gate.a", "d_lora1.gate.b"}, args.d_gate_lora1, needs >> 2);
  lora1.read_part(read, up, 1, up.split, {"d_lora1.up.a", "d_lora1.up.b"}, args.d_up_lora1, needs >> 4);
  lora2.read_part(read, down, 0, true, {"d_lora2.a", "d_lora2.b"}, args.d_lora2, needs >> 6);
  return {lora1, lora2};
}

}  // namespace

Call<ops::FusedMoeBackward> check(const moiety_fused_moe_backward_args& args, Phase phase) {
  require_bits("needs", args.needs, MOIETY_D_ALL | MOIETY_D_LORA1 | MOIETY_D_LORA2, "moiety_gradient bits");
  require_bits("column_major", args.column_major, MOIETY_D_W1 | MOIETY_D_W2,
               "MOIETY_D_W1, MOIETY_D_W2 or both");
  require_bits("accumulate", args.accumulate,
               (args.d_w1 != nullptr ? MOIETY_D_W1 : 0) | (args.d_w2 != nullptr ? MOIETY_D_W2 : 0),
               "MOIETY_D_W1, MOIETY_D_W2 or both, for outputs that are given");

  Arguments read(phase);
  const Tensor& x = read.input("x", args.x, kFloats, {{"T", "H"}});
  const i32 tokens = x.shape[0];
  const i32 hidden = x.shape[1];
  const Input input{x, x.type, tokens, hidden};
  const CheckedExperts experts = read_experts(read, experts_of(args), &x, &input);
  Call<ops::FusedMoe> layer = experts.call;
  ops::MoeProblem& p = layer.problem;
  const ops::Projection &up = p.experts.up, &down = p.experts.down;
  const Tensor& ids = read.input("ids", args.ids, kIndices, {{tokens, "k"}, {&x}});
  require_slots(ids);
  p.top_k = ids.shape[1];
  const Tensor& weights = read.input("weights", args.weights, kFloats, {{tokens, p.top_k}, {&ids}});
  const Tensor& dout = read.input("dout", args.dout, kFloats, {{tokens, hidden}, {&x}});
  set_adapters(p, layer.operands, read_adapters(read, args.adapters, x));
  set_batch(p, x, weights.type, Arguments::kAbsent);
  set_batch(layer.operands, x, ids, weights, Arguments::kAbsent);
  const Tensor& preactivation =
      read.input("preactivation", args.preactivation, Types::like(x), {{tokens * p.top_k, up.n}, {&ids}});
  set_preactivation(p, layer.operands, preactivation);

  // `usual` is `none` if there is no such gradient.
  const auto gradient = [&](const char* name, const moiety_tensor* given, i32 bit, DType usual,
                            const Shape& shape) -> const Tensor& {
    if (usual == DType::none && given != nullptr) {
      const std::string reason = bit == MOIETY_D_W1   ? "w1 is quantized"
                                 : bit == MOIETY_D_W2 ? "w2 is quantized"
                                                      : concat(name + 2, " is absent");
      fail(MOIETY_BAD_VALUE, name, " is given, but ", reason, "; expected none");
    }
    const bool wanted = given != nullptr || (usual != DType::none && (args.needs & bit) != 0);
    return wanted ? read.output(name, given, kFloats, usual, shape) : Arguments::kAbsent;
  };
  const auto unless_quantized = [&](const ops::Projection& w) {
    return w.quantized() ? DType::none : x.type;
  };
  const Tensor& d_x = gradient("d_x", args.d_x, MOIETY_D_X, x.type, {{tokens, hidden}, {&x}});
  const bool adds_to_d_w1 = (args.accumulate & MOIETY_D_W1) != 0,
             adds_to_d_w2 = (args.accumulate & MOIETY_D_W2) != 0;
  const Tensor& d_w1 = gradient(adds_to_d_w1 ? "w1_grad" : "d_w1", args.d_w1, MOIETY_D_W1,
                                unless_quantized(up), {{up.experts, up.n, up.k}});
  const Tensor& d_w2 = gradient(adds_to_d_w2 ? "w2_grad" : "d_w2", args.d_w2, MOIETY_D_W2,
                                unless_quantized(down), {{down.experts, down.n, down.k}});
  const Tensor& d_weights =
      gradient("d_weights", args.d_weights, MOIETY_D_WEIGHTS, weights.type, {{tokens, p.top_k}, {&ids}});
  const Tensor& d_bias1 = gradient("d_bias1", args.d_bias1, MOIETY_D_BIAS1, up.bias, {{up.experts, up.n}});
  const Tensor& d_bias2 =
      gradient("d_bias2", args.d_bias2, MOIETY_D_BIAS2, down.bias, {{down.experts, down.n}});
  const auto [d_lora1, d_lora2] = read_lora_gradients(read, args, p.experts);

  const auto rows_of = [](const Tensor& tensor) {
    return tensor.type != DType::none ? row_storage_of(tensor) : Storage{};
  };
  return {{.device = x.device,
           .layer = p,
           .dout = dout.type,
           .dout_storage = row_storage_of(dout),
           .bias2_storage = rows_of(experts.bias2),
           .gradients = {d_x.type, d_w1.type, d_w2.type, d_weights.type, d_bias1.type, d_bias2.type,
                         d_lora1.types, d_lora2.types},
           .d_x_storage = rows_of(d_x),
           .d_w1_storage = weight_gradient_storage(d_w1, (args.column_major & MOIETY_D_W1) != 0),
           .d_w2_storage = weight_gradient_storage(d_w2, (args.column_major & MOIETY_D_W2) != 0),
           .adds_to_d_w1 = adds_to_d_w1,
           .adds_to_d_w2 = adds_to_d_w2},
          {layer.operands, dout.matrix(), d_x.matrix(), d_w1.experts(), d_w2.experts(), d_weights.matrix(),
           d_bias1.matrix(), d_bias2.matrix(), d_lora1.operands, d_lora2.operands}};
}

Call<ops::RouteBackward> check(const moiety_route_backward_args& args, Phase phase) {
  Arguments read(phase);
  const Tensor& logits = read.input("logits", args.logits, kFloats, {{"T", "E"}});
  const i32 tokens = logits.shape[0];
  const i32 experts = logits.shape[1];
  const Tensor& ids = read.input("ids", args.ids, kIndices, {{tokens, "k"}, {&logits}});
  const i32 top_k = ids.shape[1];
  if (top_k < 1 || top_k > lesser(kMaxTopK, experts)) {
    fail(MOIETY_BAD_VALUE, has_shape(ids), ", and ", has_shape(logits),
         "; expected a top-k from 1 to the number of experts, and at most ", kMaxTopK);
  }
  const Router router = read_router({.top_k = top_k,
                                     .score = args.router.score,
                                     .unnormalized = args.router.unnormalized,
                                     .scale = args.router.scale},
                                    experts);
  const Tensor& d_weights = read.input("d_weights", args.d_weights, kFloats, {{tokens, top_k}, {&ids}});
  const Tensor& d_logits = read.output("d_logits", args.d_logits, Types::like(logits), logits.type,
                                       {{tokens, experts}, {&logits}});

  return {{logits.device, tokens, experts, logits.type},
          {d_weights.matrix(), logits.matrix(), ids.index_matrix(), d_logits.matrix(), d_weights.type,
           logits.type, tokens, router}};
}

Call<ops::GroupedSum> check(const moiety_grouped_sum_args& args, Phase phase) {
  Arguments read(phase);
  const Tensor& y = read.input("y", args.y, kFloats, {{"M", "N"}});
  const i32 rows = y.shape[0];
  const i32 columns = y.shape[1];
  const Tensor& offsets = read.input("offsets", args.offsets, kIndices, {{"E"}});
  const i32 groups = offsets.shape[0];
  if (groups > kMaxExperts)
    fail(MOIETY_BAD_VALUE, has_shape(offsets), "; expected at most ", kMaxExperts, " groups");
  const Tensor& out = read.output("out", args.out, kFloats, DType::fp32, {{groups, columns}, {&y, &offsets}});

  return {{y.device, rows, groups, columns, y.type, out.type, row_storage_of(y)},
          {.y = y.matrix(),
           .offsets = offsets.index_vector(),
           .out = out.matrix(),
           .output = out.type,
           .rows = rows,
           .groups = groups,
           .columns = columns}};
}

}  // namespace moiety::api
