#include "src/api/model.h"

#include <algorithm>

#include "src/api/activation.h"
#include "src/api/tensor.h"
#include "src/formats/quantize.h"

namespace moiety::api {
namespace {

void require_count(const char* name, i64 value, i64 least, i64 most) {
  if (value < least || value > most)
    fail(MOIETY_BAD_VALUE, name, " is ", value, "; expected ", least, " to ", most);
}

}  // namespace

ModelArguments::ModelArguments(const moiety_model& model, ops::Device device, TensorCores cores, i64 tokens,
                               const char* tokens_name)
    : device_(public_device(device)) {
  require_count("model.experts", model.experts, 1, kMaxExperts);
  require_count("model.top_k", model.top_k, 1, kMaxTopK);
  require_count("model.hidden", model.hidden, 1, kMaxExtent);
  require_count("model.intermediate", model.intermediate, 1, kMaxExtent / 2);
  require_count(tokens_name, tokens, 0, kMaxExtent / model.top_k);
  if (model.format == nullptr && (model.group_size != 0 || model.zero_points != 0)) {
    fail(MOIETY_BAD_VALUE, model.group_size != 0 ? "model.group_size" : "model.zero_points",
         " is set, but model.format is not; expected the format int8 or int4");
  }
  require_count("model.lora_rank", model.lora_rank, 0, kMaxLoraRank);
  if (model.lora_rank == 0 && (model.lora_dtype.bits != 0 || model.lora_pair != 0 || model.lora_stacked != 0))
    fail(MOIETY_BAD_VALUE, "the model describes adapters, but model.lora_rank is 0; expected their rank");
  const DType type = read_dtype("the model", model.dtype, DType::bf16);
  const moiety_dtype dtype = public_dtype(type);
  const moiety_dtype routing_dtype =
      public_dtype(read_dtype("the model's routing", model.routing_dtype, DType::fp32));
  const bool gated = is_gated(read_activation(model.activation, Activation::swiglu).kind);
  const i64 w1_rows = model.intermediate * (gated ? 2 : 1);

  const auto quantized = [&](i64 experts, i64 n, i64 k) {
    const formats::Layout layout =
        formats::layout_for({.type = type,
                             .experts = static_cast<i32>(experts),
                             .n = static_cast<i32>(n),
                             .k = static_cast<i32>(k)},
                            {formats::parse_format(model.format), model.group_size, model.zero_points != 0});
    quantized_.push_back({formats::Quantized::described(layout, device, formats::form_for(layout, cores))});
    return &quantized_.back();
  };
  const auto weights = [&](i64 n, i64 k) -> moiety_weights {
    if (model.format != nullptr) return {.quantized = quantized(model.experts, n, k)};
    return {describe(dtype, {model.experts, n, k}, model.column_major != 0)};
  };

  const auto projection = [&](moiety_weights w, const moiety_tensor* bias = nullptr) {
    return &projections_.emplace_back(moiety_projection{.size = sizeof(moiety_projection),
                                                        .w = w,
                                                        .bias = bias,
                                                        .fast_accumulation = model.fast_accumulation,
                                                        .precision = model.precision});
  };
  const moiety_dtype lora_dtype = public_dtype(read_dtype("the model's adapters", model.lora_dtype, type));
  const auto factor = [&](i64 rows, i64 columns) {
    return model.lora_stacked != 0 ? describe(lora_dtype, {1, model.experts, rows, columns})
                                   : describe(lora_dtype, {model.experts, rows, columns});
  };
  const auto lora = [&](i64 n, i64 k) {
    return moiety_lora{factor(model.lora_rank, k), factor(n, model.lora_rank)};
  };
  const auto routed = [&](i64 n, i64 k, bool pair = false) {
    const moiety_weights w = weights(n, k);
    moiety_projection* const made =
        projection(w, model.biases != 0 ? describe(dtype, {model.experts, n}) : nullptr);
    if (pair) {
      made->gate_lora = made->up_lora = lora(n / 2, k);
    } else if (model.lora_rank > 0) {
      made->lora = lora(n, k);
    }
    return made;
  };

  args_ = {.size = sizeof args_,
           .x = describe(dtype, {tokens, model.hidden}),
           .ids = describe(public_dtype(DType::int32), {tokens, model.top_k}),
           .weights = describe(routing_dtype, {tokens, model.top_k}),
           .activation = model.activation,
           .max_sms = model.max_sms,
           .weight_on_input = model.weight_on_input,
           .up = routed(w1_rows, model.hidden, model.lora_pair != 0),
           .down = routed(model.hidden, model.intermediate),
           .adapters = model.lora_stacked != 0 ? describe(public_dtype(DType::int32), {tokens}) : nullptr};

  const i64 all_experts = std::max(model.experts, model.top_k);
  layer_ = {.size = sizeof layer_,
            .activation = model.activation,
            .weight_on_input = model.weight_on_input,
            .router = {.top_k = model.top_k},
            .router_weight = describe(dtype, {all_experts, model.hidden}),
            .router_bias = model.biases != 0 ? describe(dtype, {all_experts}) : nullptr,
            .max_sms = model.max_sms,
            .dtype = dtype,
            .up = args_.up,
            .down = args_.down};

  const moiety_tensor* const gate = describe(dtype, {model.hidden});
  const auto add_shared = [&](moiety_weights up, moiety_weights down) {
    moiety_layer_config& layer = layers_with_shared_.emplace_back(layer_);
    layer.shared.gate = gate;
    layer.shared_up = projection(up);
    layer.shared_down = projection(down);
  };
  add_shared({describe(dtype, {w1_rows, model.hidden})},
             {describe(dtype, {model.hidden, model.intermediate})});
  if (model.format == nullptr) return;
  add_shared({.quantized = quantized(1, w1_rows, model.hidden)},
             {.quantized = quantized(1, model.hidden, model.intermediate)});
}

const moiety_tensor* ModelArguments::describe(moiety_dtype dtype, std::initializer_list<int64_t> extents,
                                              bool column_major) {
  alignas(kVectorBytes) static char never_read;
  auto& [shape, strides, tensor] = tensors_.at(count_++);
  std::ranges::copy(extents, shape.begin());
  strides = {shape[1] * shape[2], 1, shape[1]};
  tensor = {.data = &never_read,
            .device = device_,
            .ndim = static_cast<int32_t>(extents.size()),
            .dtype = dtype,
            .shape = shape.data(),
            .strides = column_major ? strides.data() : nullptr};
  return &tensor;
}

}  // namespace moiety::api
