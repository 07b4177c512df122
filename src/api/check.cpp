#include "src/api/check.h"

#include "src/api/activation.h"
#include "src/api/router.h"
#include "src/ops/core/shapes.h"

namespace moiety::api {
namespace {

// An empty map holds no expert, but a null one would mean that there is no map.
IndexVector map_view(const Tensor& expert_map) {
  static constexpr i64 kNeverRead = 0;
  IndexVector view = expert_map.index_vector();
  if (expert_map.type != DType::none && expert_map.empty()) view.data = &kNeverRead;
  return view;
}

i32* dense_indices(const Tensor& tensor) {
  require_dense(tensor);
  return reinterpret_cast<i32*>(tensor.data);
}

}  // namespace

int read_max_sms(i32 max_sms) {
  if (max_sms < 0) fail(MOIETY_BAD_VALUE, "max_sms is ", max_sms, "; expected a number of SMs, or 0 for all");
  return max_sms;
}

ops::ExpertScalars read_expert_scalars(Arguments& read, const char* name, const moiety_tensor* given,
                                       const Tensor& w) {
  if (given == nullptr) return {};
  const Tensor& values = read.optional_scalars(name, given);
  const i32 count = values.shape[0];
  if (count != 1 && count != w.shape[0]) {
    fail(MOIETY_BAD_VALUE, name, " has ", count, " values, but ", has_shape(w), "; expected 1 or ",
         w.shape[0]);
  }
  using enum ops::ScalarSource;
  const ops::ScalarSource on_host = count == 1 ? host_value : host_vector;
  return {values.device == Device::cpu ? on_host : device,
          {values.data, count == 1 ? 0 : values.strides[0]},
          values.type};
}

Call<ops::GroupedGemm> check(const moiety_grouped_gemm_args& args, Phase phase) {
  const CheckedActivation activation = read_activation(args.activation, Activation::identity);
  if (args.bias != nullptr && args.row_bias != nullptr) {
    fail(MOIETY_BAD_VALUE, "both bias and row_bias are given; expected at most one");
  }
  if (args.accumulate != 0 && args.out == nullptr) {
    fail(MOIETY_BAD_VALUE, "accumulate is set, but out is not given; expected an out to add to");
  }
  const bool keeps_preactivation = args.preactivation != nullptr || args.keep_preactivation != 0;
  if (args.accumulate != 0 && keeps_preactivation) {
    fail(MOIETY_BAD_VALUE, "accumulate is set, and the preactivation is asked for; expected at most one");
  }

  Arguments read(phase);
  const Input input = read_input(read, args.x, true);
  const Tensor& x = input.x;
  const i32 rows = input.rows;
  const CheckedWeights w = read.weights("w", args.w, input.model(), {{"E", "N", input.columns}, {&x}});
  const InputScales x_scales = read_x_scale(read, args.x_scale, input, w, true);
  const auto [groups, n, k] = w.stack.shape;
  require_pairs(w.stack, activation.kind);
  const Tensor& offsets = read.input("offsets", args.offsets, kIndices, {{groups}, {&w.stack}});
  const Tensor& bias = read.optional_input("bias", args.bias, kFloats, {{groups, n}, {&w.stack}});
  const Tensor& row_bias =
      read.optional_input("row_bias", args.row_bias, kFloats, {{rows, n}, {&x, &w.stack}});
  const Tensor& row_scale = read.optional_input("row_scale", args.row_scale, kFloats, {{rows}, {&x}});
  const ops::ExpertScalars alpha = read_expert_scalars(read, "alpha", args.alpha, w.stack);

  const moiety_dtype& asked = args.out_dtype;
  const bool typed = asked.code != 0 || asked.bits != 0 || asked.lanes != 0;
  const Tensor model{.name = "out_dtype",
                     .type = typed ? kFloats.check("out_dtype", asked) : input.usual_output()};
  const Tensor& out = read.output("out", args.out, typed ? Types::like(model) : kFloats, model.type,
                                  {{rows, ops::output_columns(activation.kind, n)}, {&x, &w.stack}});
  const Tensor& preactivation = keeps_preactivation
                                    ? read.output("preactivation", args.preactivation, Types::like(out),
                                                  out.type, {{rows, n}, {&x, &w.stack}})
                                    : Arguments::kAbsent;

  const GemmSpec spec{.input = input.type,
                      .output = out.type,
                      .alpha = alpha.kernel_type(),
                      .bias = bias.type,
                      .row_bias = row_bias.type,
                      .row_scale = row_scale.type,
                      .activation = activation.kind,
                      .layout = activation.layout,
                      .accumulate = args.accumulate != 0,
                      .x_storage = row_storage_of(x),
                      .w_storage = w.storage,
                      .out_storage = row_storage_of(out, keeps_preactivation ? preactivation : out),
                      .codes = w.codes,
                      .form = w.form,
                      .x_scales = input.quantized() ? x_scales.span() : ScaleSpan::none,
                      .fast_accumulation = args.fast_accumulation != 0 && w.form.is_fp8(),
                      .preactivation = preactivation.type};
  return {{x.device, {spec, rows, groups, n, k}, alpha.source, w.separate()},
          {.rows = rows,
           .x = x.matrix(),
           .w = w.weights,
           .offsets = offsets.index_vector(),
           .out = out.matrix(),
           .preactivation = preactivation.matrix(),
           .bias = bias.matrix(),
           .row_bias = row_bias.matrix(),
           .alpha = alpha,
           .row_scale = row_scale.vector(),
           .activation = activation.params,
           .x_scales = x_scales}};
}

Call<ops::Route> check(const moiety_route_args& args, Phase phase) {
  Arguments read(phase);
  const Tensor& logits = read.input("logits", args.logits, kFloats, {{"T", "E"}});
  const i32 tokens = logits.shape[0];
  const Router router = read_router(args.router, logits.shape[1]);
  const Tensor& bias = read.optional_input("bias", args.bias, kFloats, {{router.experts}, {&logits}});
  const Tensor& ids = read.output("ids", args.ids, {DType::int32}, DType::int32, {{tokens, router.top_k}});
  const Tensor& weights =
      read.output("weights", args.weights, {DType::fp32}, DType::fp32, {{tokens, router.top_k}});

  return {{logits.device, tokens, router.experts, router.top_k},
          {logits.matrix(), bias.vector(), ids.matrix(), weights.matrix(), logits.type, bias.type, tokens,
           router}};
}

Call<ops::FusedMoe> check_experts(const moiety_fused_moe_args& args, Arguments& read, const Tensor* model,
                                  const Input* input) {
  const CheckedActivation activation = read_activation(args.activation, Activation::swiglu);
  if (args.expert_map != nullptr && args.first_expert != 0) {
    fail(MOIETY_BAD_VALUE, "first_expert is ", args.first_expert,
         " and expert_map is given; expected at most one of them");
  }
  if (args.first_expert < 0)
    fail(MOIETY_BAD_VALUE, "first_expert is ", args.first_expert, "; expected 0 or more");
  if (args.expert_activation != nullptr && !has_parameters(activation.kind)) {
    fail(MOIETY_BAD_VALUE, "expert_activation is given, but ", describe(activation.kind),
         " has no parameters; expected none");
  }

  const char* const rows = is_gated(activation.kind) ? "2I" : "I";
  const CheckedWeights w1 =
      input != nullptr ? read.weights("w1", args.w1, model, {{"E", rows, input->columns}, {&input->x}})
                       : read.weights("w1", args.w1, model, {{"E", rows, "H"}});
  const auto [experts, w1_rows, hidden] = w1.stack.shape;
  require_pairs(w1.stack, activation.kind);
  const i32 intermediate = ops::output_columns(activation.kind, w1_rows);
  const CheckedWeights w2 =
      read.weights("w2", args.w2, model, {{experts, hidden, intermediate}, {&w1.stack}});
  const InputScales x_scales = input != nullptr ? read_x_scale(read, args.x_scale, *input, w1, false)
                                                : read_static_scale(read, "x_scale", args.x_scale, w1);
  const InputScales hidden_scale = read_static_scale(read, "hidden_scale", args.hidden_scale, w2);
  if (model == nullptr && w2.codes == DType::none) model = &w2.stack;
  const Tensor& bias1 = read.optional_input("bias1", args.bias1, kFloats, {{experts, w1_rows}, {&w1.stack}});
  const Tensor& bias2 = read.optional_input("bias2", args.bias2, kFloats, {{experts, hidden}, {&w2.stack}});
  const Tensor& expert_activation =
      read.optional_input("expert_activation", args.expert_activation, kFloats, {{experts, 3}, {&w1.stack}});
  const Tensor& expert_map =
      read.optional_input("expert_map", args.expert_map, kIndices, {{"global experts"}});

  return {{.device = w1.stack.device,
           .experts = experts,
           .hidden = hidden,
           .w1_rows = w1_rows,
           .input = model != nullptr ? model->type : DType::none,
           .bias1 = bias1.type,
           .bias2 = bias2.type,
           .activation = activation.kind,
           .layout = activation.layout,
           .separate_w1 = w1.separate(),
           .separate_w2 = w2.separate(),
           .w1_storage = w1.storage,
           .w2_storage = w2.storage,
           .weight_on_input = args.weight_on_input != 0,
           .expert_activation = expert_activation.type,
           .w1_codes = w1.codes,
           .w2_codes = w2.codes,
           .w1_form = w1.form,
           .w2_form = w2.form,
           .x_scales = input != nullptr && input->quantized() ? x_scales.span() : ScaleSpan::none,
           .fast_accumulation = args.fast_accumulation != 0,
           .static_hidden_scale = hidden_scale.present()},
          {.w1 = w1.weights,
           .w2 = w2.weights,
           .bias1 = bias1.matrix(),
           .bias2 = bias2.matrix(),
           .expert_map = map_view(expert_map),
           .map_size = expert_map.shape[0],
           .first_expert = args.first_expert,
           .activation = activation.params,
           .expert_activation = expert_activation.matrix(),
           .x_scales = x_scales,
           .hidden_scale = hidden_scale}};
}

void set_batch(ops::FusedMoe::Problem& problem, const Tensor& x, DType weights, const Tensor& out) {
  problem.tokens = x.shape[0];
  problem.output = out.type;
  if (is_narrow(x.type)) problem.x_codes = x.type;
  if (problem.input == DType::none) problem.input = out.type == DType::fp32 ? DType::bf16 : out.type;
  problem.weights = weights;
  problem.x_storage = row_storage_of(x);
  if (out.type != DType::none) problem.out_storage = row_storage_of(out);
}

void set_batch(ops::FusedMoe::Operands& operands, const Tensor& x, const Tensor& ids, const Tensor& weights,
               const Tensor& out) {
  operands.tokens = x.shape[0];
  operands.x = x.matrix();
  operands.ids = ids.index_matrix();
  operands.weights = weights.matrix();
  operands.out = out.matrix();
}

void set_preactivation(Call<ops::FusedMoe>& call, const Tensor& preactivation) {
  call.problem.saves = true;
  call.problem.preactivation_storage = row_storage_of(preactivation);
  call.operands.preactivation = preactivation.matrix();
}

Call<ops::FusedMoe> check(const moiety_fused_moe_args& args, Phase phase) {
  Arguments read(phase);
  const Input input = read_input(read, args.x, false);
  const Tensor& x = input.x;
  const i32 tokens = input.rows;
  Call<ops::FusedMoe> call = check_experts(args, read, input.model(), &input);
  const Tensor& ids = read.input("ids", args.ids, kIndices, {{tokens, "k"}, {&x}});
  require_slots(ids);
  const Tensor& weights = read.input("weights", args.weights, kFloats, {{tokens, ids.shape[1]}, {&ids}});
  const Tensor& out =
      read.output("out", args.out, kFloats, input.usual_output(), {{tokens, x.shape[1]}, {&x}}, &x);

  call.problem.top_k = ids.shape[1];
  set_batch(call.problem, x, weights.type, out);
  set_batch(call.operands, x, ids, weights, out);
  if (args.keep_preactivation == 0 && args.preactivation == nullptr) return call;

  kFloats.check("x of a call that saves for a backward pass", args.x->dtype);
  const Tensor& preactivation = read.output("preactivation", args.preactivation, Types::like(x), x.type,
                                            {{tokens * ids.shape[1], call.problem.w1_rows}, {&ids}});
  set_preactivation(call, preactivation);
  return call;
}

Call<ops::Permute> check(const moiety_permute_args& args, Phase phase) {
  if (args.num_experts < 0 || args.num_experts > kMaxExperts) {
    fail(MOIETY_BAD_VALUE, "num_experts is ", args.num_experts, "; expected 0 to ", kMaxExperts);
  }
  const auto experts = static_cast<i32>(args.num_experts);

  Arguments read(phase);
  const Tensor& x = read.input("x", args.x, kFloats, {{"T", "H"}});
  const i32 tokens = x.shape[0];
  const i32 columns = x.shape[1];
  const Tensor& ids = read.input("ids", args.ids, kIndices, {{tokens, "k"}, {&x}});
  require_slots(ids);
  const i32 top_k = ids.shape[1];
  const Tensor& out =
      read.output("out", args.out, Types::like(x), x.type, {{tokens * top_k, columns}, {&x, &ids}});
  const Tensor& offsets = read.output("offsets", args.offsets, {DType::int32}, DType::int32, {{experts}});
  const Tensor& rows =
      read.output("rows", args.rows, {DType::int32}, DType::int32, {{tokens, top_k}, {&ids}});

  return {
      {x.device, tokens, top_k, experts, columns, x.type, row_storage_of(x), row_storage_of(out)},
      {tokens, x.matrix(), ids.index_matrix(), out.matrix(), dense_indices(offsets), dense_indices(rows)}};
}

Call<ops::Combine> check(const moiety_combine_args& args, Phase phase) {
  Arguments read(phase);
  const Tensor& y = read.input("y", args.y, kFloats, {{"M", "H"}});
  const i32 y_rows = y.shape[0];
  const i32 columns = y.shape[1];
  const Tensor& rows = read.input("rows", args.rows, kIndices, {{"T", "k"}});
  require_slots(rows);
  const i32 tokens = rows.shape[0];
  const i32 top_k = rows.shape[1];
  const Tensor& weights = read.input("weights", args.weights, kFloats, {{tokens, top_k}, {&rows}});
  const Tensor& out = read.output("out", args.out, kFloats, y.type, {{tokens, columns}, {&y, &rows}});

  return {{y.device, tokens, top_k, columns, y_rows, y.type, weights.type, out.type, row_storage_of(y),
           row_storage_of(out)},
          {y.matrix(), weights.matrix(), out.matrix(), rows.index_matrix(), tokens, top_k, columns, y_rows}};
}

}  // namespace moiety::api
