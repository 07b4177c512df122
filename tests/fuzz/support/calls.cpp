#include "tests/fuzz/support/calls.h"

#include <utility>

#include "src/ops/projection/fp8_image.h"
#include "tests/fuzz/support/harness.h"

namespace moiety::fuzz {
namespace {

using enum DType;

// What `fused_moe`, its backward pass and a layer object have in common.
struct Model {
  DType type;
  i64 tokens, top_k, experts, all_experts, hidden, width, w1_rows;
  bool gated, quantized;
};

template <class Args>
Model draw_experts(Arguments& a, Args& args) {
  Model m{a.float_type(), a.rows(), a.top_k(), a.experts(), 0, a.width(), a.width()};
  args.activation = a.activation(m.gated, true);
  m.w1_rows = m.gated ? 2 * m.width : m.width;
  m.quantized = a.sometimes();
  m.all_experts = m.experts + a.below(3);
  args.w1 = a.weights(m.type, m.experts, m.w1_rows, m.hidden, m.quantized);
  args.w2 = a.weights(m.type, m.experts, m.hidden, m.width, m.quantized != a.rarely());
  args.bias1 = a.optional_floats({m.experts, m.w1_rows});
  args.bias2 = a.optional_floats({m.experts, m.hidden});
  if (a.sometimes()) args.expert_map = a.indices({m.all_experts}, m.experts);
  args.first_expert = a.mostly(args.expert_map == nullptr ? a.below(m.all_experts - m.experts + 1) : 0);
  if (args.activation.kind == MOIETY_ACTIVATION_DEFAULT || a.rarely())
    args.expert_activation = a.optional_floats({m.experts, 3});
  args.weight_on_input = a.sometimes();
  args.max_sms = a.max_sms();
  return m;
}

moiety_lora draw_lora(Arguments& a, DType type, i64 experts, i64 n, i64 k, i64 adapters) {
  const i64 rank = a.mostly(a.one_of<i64>({1, 8, 24, 256}));
  const auto factor = [&](i64 rows, i64 columns) {
    Sizes shape{a.sometimes() ? 1 : experts, rows, columns};
    if (adapters > 0) shape.insert(shape.begin(), adapters);
    return a.tensors.input(a.sometimes() ? fp32 : type, shape);
  };
  return {factor(rank, k), factor(n, rank), {a.flag(), 0.5f}};
}

// Gives `parts` what only a projection can hold.
const moiety_projection* draw_projection(Arguments& a, moiety_projection parts, DType type,
                                         const Sizes& shape, i64 adapters) {
  const i64 experts = shape[0], n = shape[1], k = shape[2];
  parts.size = sizeof parts;
  parts.precision =
      a.mostly(a.one_of<i64>({MOIETY_PRECISION_FP8, MOIETY_PRECISION_DEFAULT, MOIETY_PRECISION_FP4}));
  if (adapters > 0 || a.sometimes()) {
    if (a.sometimes())
      (a.flag() ? parts.gate_lora : parts.up_lora) = draw_lora(a, type, experts, n / 2, k, adapters);
    else
      parts.lora = draw_lora(a, type, experts, n, k, adapters);
  }
  if (a.sometimes())
    parts.fp8_copy = a.tensors.dense_input(uint8, {a.mostly(0), ops::Fp8Image::kCopyColumns});
  return a.keep(
      new moiety_projection(parts), +[](moiety_projection* kept) { delete kept; });
}

// Often moves the short form's fields into `up` and `down`.
template <class Args>
void draw_projections(Arguments& a, Args& args, const Model& m) {
  if (a.flag()) return;
  moiety_projection up{.w = std::exchange(args.w1, {}), .bias = std::exchange(args.bias1, {})};
  moiety_projection down{.w = std::exchange(args.w2, {}), .bias = std::exchange(args.bias2, {})};
  if constexpr (requires { args.hidden_scale; }) {
    up.input_scale = std::exchange(args.x_scale, {});
    down.input_scale = std::exchange(args.hidden_scale, {});
    up.fast_accumulation = down.fast_accumulation = std::exchange(args.fast_accumulation, {});
  }
  i64 adapters = 0;
  if constexpr (requires { args.adapters; }) {
    if (a.sometimes()) args.adapters = a.indices({m.tokens}, adapters = 1 + a.below(3));
  }
  args.up = draw_projection(a, up, m.type, {m.experts, m.w1_rows, m.hidden}, adapters);
  args.down = draw_projection(a, down, m.type, {m.experts, m.hidden, m.width}, adapters);
}

Arguments::Rows draw_rows(Arguments& a, DType type, i64 rows, i64 columns, i64 groups,
                          bool may_be_quantized) {
  if (may_be_quantized && a.flag()) return a.quantized_rows(rows, columns, groups);
  return {a.tensors.input(type, {rows, columns}), may_be_quantized ? a.static_scale() : nullptr};
}

const moiety_tensor* out_or_x(Arguments& a, const Model& m, const moiety_tensor* x) {
  return a.byte() >= 240 ? a.tensors.also_output(x) : a.tensors.output(a.float_type(), {m.tokens, m.hidden});
}

moiety_rank draw_rank(Arguments& a) {
  return a.sometimes() ? moiety_rank{a.mostly(a.below(2)), a.mostly<i64>(2)} : moiety_rank{};
}

moiety_shared_expert draw_shared_expert(Arguments& a, const Model& m) {
  const i64 width = a.width(), rows = m.gated ? 2 * width : width;
  moiety_shared_expert shared{.bias1 = a.optional_floats({rows}), .bias2 = a.optional_floats({m.hidden})};
  if (a.flag()) shared.gate = a.tensors.input(m.type, {m.hidden});
  if (m.quantized && a.flag()) {
    shared.quantized_w1 = a.quantized(1, rows, m.hidden);
    shared.quantized_w2 = a.quantized(1, m.hidden, width);
  } else {
    shared.w1 = a.tensors.input(m.type, {rows, m.hidden});
    shared.w2 = a.tensors.input(m.type, {m.hidden, width});
  }
  return shared;
}

moiety_swizzle_args draw_swizzle(Arguments& a, bool inverse) {
  const i64 groups = a.experts(), rows = a.rows(), columns = a.width(), step = a.below(70);
  moiety_swizzle_args args{.columnwise = a.flag(), .compact = a.flag()};
  const i64 block = a.one_of<i64>({32, 16, 1, 128, kMaxExperts});
  args.block = a.mostly(block);
  const i64 wrong = a.rarely() ? a.below(2 * groups) : -1, odd = a.hostile();
  args.shapes = a.tensors.input(a.index_type(), {groups, 2}, [=](i64 index) {
    return index == wrong ? odd : index % 2 == 1 ? columns : rows + index / 2 % 2 * step;
  });
  if (!a.tensors.usable()) args.shapes = nullptr;  // planning reads them

  // Just what the shapes need, which planning tells.
  const auto length = [&](bool swizzled) -> i64 {
    const i64 longest = kMaxExtent;
    const moiety_tensor any{
        reinterpret_cast<void*>(i64{1} << 57), {MOIETY_CPU}, 1, {MOIETY_UINT, 8, 1}, &longest};
    moiety_swizzle_args probe = args;
    probe.size = sizeof probe;
    probe.scales = &any;
    moiety_plan* plan = nullptr;
    moiety_output output{};
    if (accepted((swizzled ? moiety_swizzle_scales_plan : moiety_unswizzle_scales_plan)(&probe, &plan)))
      accepted(moiety_plan_output(a.keep(plan, moiety_plan_destroy), 0, &output));
    return output.shape[0] + (a.sometimes() ? a.below(5) - 1 : 0);
  };
  const DType type = a.one_of({uint8, e8m0, e4m3, int8});
  const Sizes matrix{groups * rows + groups / 2 * step, ceil_div(columns, block)};
  const Sizes plain = !inverse && a.sometimes() ? matrix : Sizes{length(false)}, swizzled{length(true)};
  args.scales = a.tensors.dense_input(type, inverse ? swizzled : plain);
  args.out = a.tensors.output(type, inverse ? plain : swizzled, true);
  return args;
}

}  // namespace

moiety_grouped_gemm_args grouped_gemm(Arguments& a) {
  const DType type = a.float_type(), output = a.float_type();
  const i64 rows = a.rows(), groups = a.experts(), columns = a.width(), k = a.width();
  bool gated = false;
  moiety_grouped_gemm_args args{.activation = a.activation(gated, false)};
  const i64 n = gated ? 2 * columns : columns;
  const bool quantized = a.flag();
  const Arguments::Rows x = draw_rows(a, type, rows, k, groups, quantized);
  args.x = x.values, args.x_scale = x.scales;
  args.w = a.weights(type, groups, n, k, quantized);
  args.offsets = a.offsets(groups, rows);
  args.bias = a.optional_floats({groups, n});
  if (args.bias == nullptr || a.rarely()) args.row_bias = a.optional_floats({rows, n});
  args.alpha = a.optional_scalars(groups);
  args.row_scale = a.optional_floats({rows});
  args.out_dtype = a.setting(output);
  args.accumulate = a.sometimes();
  args.tactic = a.tactic();
  args.max_sms = a.max_sms();
  args.fast_accumulation = a.flag();
  args.out = a.tensors.output(output, {rows, columns});
  if (args.accumulate == 0 && a.sometimes()) args.preactivation = a.tensors.output(output, {rows, n});
  args.keep_preactivation = a.rarely();
  if (a.flag()) {
    const moiety_projection parts{.w = std::exchange(args.w, {}),
                                  .bias = std::exchange(args.bias, {}),
                                  .input_scale = std::exchange(args.x_scale, {}),
                                  .fast_accumulation = std::exchange(args.fast_accumulation, {})};
    args.projection = draw_projection(a, parts, type, {groups, n, k}, 0);
  }
  return args;
}

moiety_route_args route(Arguments& a) {
  const i64 tokens = a.rows(), experts = a.width();
  const moiety_router router = a.router(experts);
  return {.logits = a.floats({tokens, experts}),
          .bias = a.optional_floats({experts}),
          .router = router,
          .ids = a.tensors.output(int32, {tokens, router.top_k}),
          .weights = a.tensors.output(fp32, {tokens, router.top_k}),
          .max_sms = a.max_sms()};
}

moiety_fused_moe_args fused_moe(Arguments& a) {
  moiety_fused_moe_args args{};
  const Model m = draw_experts(a, args);
  const Arguments::Rows x = draw_rows(a, m.type, m.tokens, m.hidden, 0, m.quantized);
  args.x = x.values, args.x_scale = x.scales;
  if (m.quantized) args.hidden_scale = a.static_scale();
  args.ids = a.indices({m.tokens, m.top_k}, m.all_experts);
  args.weights = a.floats({m.tokens, m.top_k});
  args.max_workspace_bytes = a.max_workspace_bytes();
  if (a.flag()) args.up_tactic = a.tactic(), args.down_tactic = a.tactic();
  args.batch_invariant = a.sometimes();
  args.fast_accumulation = a.flag();
  if (a.rarely()) args.num_experts = a.mostly(m.all_experts);
  args.out = out_or_x(a, m, args.x);
  if (a.sometimes()) args.preactivation = a.tensors.output(m.type, {m.tokens * m.top_k, m.w1_rows});
  args.keep_preactivation = a.rarely();
  draw_projections(a, args, m);
  return args;
}

moiety_batched_moe_args batched_moe(Arguments& a) {
  moiety_fused_moe_args layer{};
  const Model m = draw_experts(a, layer);
  const bool narrow = m.quantized && a.flag();
  const Sizes shape{m.experts, m.tokens, m.hidden};
  const auto scales = [&] {
    const DType type = a.one_of({fp32, bf16, e8m0, uint8, int32});
    const i64 columns = ceil_div<i64>(m.hidden, type == int32 ? 512 : 128);
    return a.tensors.input(type,
                           a.sometimes() ? Sizes{m.experts, m.tokens} : Sizes{m.experts, m.tokens, columns});
  };
  const moiety_tensor* const x = a.tensors.input(narrow ? a.one_of({e4m3, e5m2}) : m.type, shape);
  return {.x = x,
          .w1 = layer.w1,
          .w2 = layer.w2,
          .counts = a.indices({m.experts}, m.tokens + 2),
          .out = a.byte() >= 240 ? a.tensors.also_output(x) : a.tensors.output(a.float_type(), shape),
          .bias1 = layer.bias1,
          .bias2 = layer.bias2,
          .activation = layer.activation,
          .expert_activation = layer.expert_activation,
          .x_scale = narrow && a.flag() ? scales()
                     : m.quantized      ? a.static_scale()
                                        : nullptr,
          .hidden_scale = m.quantized ? a.static_scale() : nullptr,
          .fast_accumulation = a.flag(),
          .zero_unfilled = a.flag(),
          .expected_rows = a.mostly(a.below(40)),
          .up_tactic = a.tactic(),
          .down_tactic = a.tactic(),
          .max_sms = layer.max_sms,
          .batch_invariant = a.sometimes()};
}

moiety_permute_args permute(Arguments& a) {
  const DType type = a.float_type();
  const i64 tokens = a.rows(), top_k = a.top_k(), experts = a.experts(), hidden = a.width();
  return {.x = a.tensors.input(type, {tokens, hidden}),
          .ids = a.indices({tokens, top_k}, experts + 1),
          .num_experts = a.mostly(experts),
          .out = a.tensors.output(type, {tokens * top_k, hidden}),
          .offsets = a.tensors.output(int32, {experts}, true),
          .rows = a.tensors.output(int32, {tokens, top_k}, true),
          .max_sms = a.max_sms()};
}

moiety_combine_args combine(Arguments& a) {
  const i64 tokens = a.rows(), top_k = a.top_k(), rows = a.rows(), hidden = a.width();
  return {.y = a.floats({rows, hidden}),
          .rows = a.indices({tokens, top_k}, rows + 1),
          .weights = a.floats({tokens, top_k}),
          .out = a.tensors.output(a.float_type(), {tokens, hidden}),
          .max_sms = a.max_sms()};
}

moiety_layer_args layer(Arguments& a) {
  moiety_layer_config config{.size = sizeof config};
  const Model m = draw_experts(a, config);
  const i64 source = a.below(3);
  config.router = a.router(m.all_experts);
  if (source == 0 || a.sometimes()) {
    config.router_weight = a.tensors.input(m.type, {m.all_experts, m.hidden});
    config.router_bias = a.optional_floats({m.all_experts});
  }
  config.selection_bias = a.optional_floats({m.all_experts});
  config.num_experts = a.mostly(a.sometimes() ? 0 : m.all_experts);
  if (a.flag()) config.shared = draw_shared_expert(a, m);
  config.expert_parallel = a.flag() ? moiety_rank{0, 1} : draw_rank(a);
  config.tensor_parallel = draw_rank(a);
  config.max_workspace_bytes = a.max_workspace_bytes();
  config.batch_invariant = a.sometimes();
  config.dtype = a.setting(m.type);
  if (m.quantized) config.x_scale = a.static_scale(), config.hidden_scale = a.static_scale();
  config.fast_accumulation = a.flag();
  draw_projections(a, config, m);
  moiety_layer* made = nullptr;
  accepted(moiety_layer_create(&config, &made));
  require((moiety_layer_num_experts(made) > 0) == (made != nullptr), "a layer has experts");

  const Arguments::Rows x = draw_rows(a, m.type, m.tokens, m.hidden, 0, m.quantized && source != 0);
  moiety_layer_args args{.layer = a.keep(made, moiety_layer_destroy), .x = x.values, .x_scale = x.scales};
  if (source == 1 || a.rarely()) args.logits = a.floats({m.tokens, m.all_experts});
  if (source == 2 || a.rarely()) args.ids = a.indices({m.tokens, config.router.top_k}, m.all_experts);
  if (source == 2) args.weights = a.floats({m.tokens, config.router.top_k});
  args.out = out_or_x(a, m, args.x);
  if (size_t bytes = 0; a.rarely() && a.tensors.usable())
    accepted(moiety_layer_prepare(made, a.mostly(a.below(4)), a.setting(m.type), a.setting(m.type), &bytes));
  if (a.rarely() && a.tensors.usable())
    accepted(moiety_layer_prepare_backward(made, a.mostly(a.below(4)), a.setting(m.type)));
  return args;
}

moiety_grouped_dglu_args grouped_dglu(Arguments& a) {
  const bool narrow = a.sometimes();
  const DType type = narrow ? bf16 : a.float_type();
  const i64 rows = a.rows(), groups = a.experts(), hidden = a.width(), width = a.width();
  bool gated = false;
  const moiety_activation activation = a.activation(gated, true);
  const i64 columns = gated ? 2 * width : width;
  const Arguments::Rows dy = draw_rows(a, type, rows, hidden, groups, narrow);
  return {.dy = dy.values,
          .w = a.weights(type, groups, hidden, width, a.sometimes()),
          .offsets = a.offsets(groups, rows),
          .preactivation = a.floats({rows, columns}),
          .d_preactivation = a.tensors.output(type, {rows, columns}),
          .d_row_scale = a.flag() ? a.tensors.output(fp32, {rows}) : nullptr,
          .d_bias = a.flag() ? a.tensors.output(fp32, {groups, columns}) : nullptr,
          .row_scale = a.optional_floats({rows}),
          .alpha = a.optional_scalars(groups),
          .beta = a.optional_scalars(groups),
          .dy_scale = dy.scales,
          .activation = activation,
          .tactic = a.tactic(),
          .max_sms = a.max_sms(),
          .all_outputs = a.rarely()};
}

moiety_grouped_wgrad_args grouped_wgrad(Arguments& a) {
  const bool narrow = a.flag(), separate = a.sometimes();
  const DType type = narrow ? bf16 : a.float_type(), output = a.float_type();
  const i64 rows = a.rows(), groups = a.experts(), n = a.width(), k = a.width();
  const Arguments::Rows dy = draw_rows(a, type, rows, n, groups, narrow);
  const Arguments::Rows x = draw_rows(a, type, rows, k, groups, narrow);
  return {.dy = dy.values,
          .x = x.values,
          .offsets = a.offsets(groups, rows),
          .out = !separate || a.rarely() ? a.tensors.output(output, {groups, n, k}) : nullptr,
          .separate_out = separate ? a.separate(output, groups, n, k, true) : nullptr,
          .dy_scale = dy.scales,
          .x_scale = x.scales,
          .columnwise = a.sometimes(),
          .swizzled = a.sometimes(),
          .out_dtype = a.setting(output),
          .accumulate = a.sometimes(),
          .tactic = a.tactic(),
          .max_sms = a.max_sms(),
          .precision = a.mostly(a.below(2))};
}

moiety_fp8_copy_args fp8_copy(Arguments& a) {
  const DType type = a.float_type();
  const i64 experts = a.experts(), n = a.width(), k = a.width();
  return {.w = a.weights(type, experts, n, k, a.rarely()),
          .out = a.tensors.output(uint8, {a.mostly(0), ops::Fp8Image::kCopyColumns}, true),
          .max_sms = a.max_sms()};
}

moiety_fused_moe_backward_args fused_moe_backward(Arguments& a) {
  moiety_fused_moe_backward_args args{};
  const Model m = draw_experts(a, args);
  args.dout = a.floats({m.tokens, m.hidden});
  args.x = a.tensors.input(m.type, {m.tokens, m.hidden});
  args.ids = a.indices({m.tokens, m.top_k}, m.all_experts);
  args.weights = a.floats({m.tokens, m.top_k});
  args.preactivation = a.tensors.input(m.type, {m.tokens * m.top_k, m.w1_rows});
  const auto gradient = [&](bool exists, const Sizes& shape) {
    return (exists ? a.flag() : a.rarely()) ? a.tensors.output(a.float_type(), shape) : nullptr;
  };
  args.d_x = gradient(true, {m.tokens, m.hidden});
  args.d_w1 = gradient(!m.quantized, {m.experts, m.w1_rows, m.hidden});
  args.d_w2 = gradient(!m.quantized, {m.experts, m.hidden, m.width});
  args.d_weights = gradient(true, {m.tokens, m.top_k});
  args.d_bias1 = gradient(args.bias1 != nullptr, {m.experts, m.w1_rows});
  args.d_bias2 = gradient(args.bias2 != nullptr, {m.experts, m.hidden});
  args.needs = a.mostly(a.sometimes() ? a.byte() & MOIETY_D_ALL : 0);
  args.column_major = a.mostly(a.byte() & (MOIETY_D_W1 | MOIETY_D_W2));
  if (a.flag()) args.dglu_tactic = a.tactic(), args.dx_tactic = a.tactic(), args.wgrad_tactic = a.tactic();
  if (a.sometimes()) args.accumulate = a.mostly(a.byte() & (MOIETY_D_W1 | MOIETY_D_W2));
  draw_projections(a, args, m);
  return args;
}

moiety_route_backward_args route_backward(Arguments& a) {
  const DType type = a.float_type();
  const i64 tokens = a.rows(), top_k = a.top_k(), experts = a.width();
  return {.d_weights = a.floats({tokens, top_k}),
          .logits = a.tensors.input(type, {tokens, experts}),
          .ids = a.indices({tokens, top_k}, experts + 1),
          .router = a.router(experts),
          .d_logits = a.tensors.output(type, {tokens, experts}),
          .max_sms = a.max_sms()};
}

moiety_grouped_sum_args grouped_sum(Arguments& a) {
  const i64 rows = a.rows(), groups = a.experts(), columns = a.width();
  return {.y = a.floats({rows, columns}),
          .offsets = a.offsets(groups, rows),
          .out = a.tensors.output(a.float_type(), {groups, columns}),
          .max_sms = a.max_sms()};
}

moiety_dequantize_args dequantize(Arguments& a) {
  const DType type = a.float_type();
  const i64 experts = a.experts(), n = a.width(), k = a.width();
  return {.w = a.quantized(experts, n, k),
          .out = a.tensors.output(type, {experts, n, k}, true),
          .out_dtype = a.setting(type)};
}

moiety_swizzle_args swizzle_scales(Arguments& a) { return draw_swizzle(a, false); }

moiety_swizzle_args unswizzle_scales(Arguments& a) { return draw_swizzle(a, true); }

moiety_mxfp8_args quantize_mxfp8(Arguments& a) {
  const i64 rows = a.rows(), columns = a.width(), groups = a.experts();
  moiety_mxfp8_args args{.x = a.floats({rows, columns}),
                         .offsets = a.flag() ? a.offsets(groups, rows) : nullptr,
                         .values = a.tensors.output(e4m3, {rows, columns}),
                         .columnwise = a.flag(),
                         .swizzled = a.flag()};
  const i64 bands = rows == 0 ? 0 : ceil_div<i64>(rows, 128) + (args.offsets != nullptr ? groups : 0);
  const Sizes flat{lesser<i64>(bands, 1 << 24) * 4 * round_up<i64>(columns, 128)};
  const Sizes plain{rows, ceil_div<i64>(columns, 32)};
  args.scales = a.tensors.output(a.one_of({uint8, e8m0}),
                                 args.columnwise != 0 || args.swizzled != 0 ? flat : plain, true);
  return args;
}

}  // namespace moiety::fuzz
