#include "python/binding/layer.h"

#include "moiety/layer.h"
#include "python/binding/operation.h"
#include "python/binding/options.h"
#include "python/binding/quantized.h"

namespace moiety::python {
namespace {

using nb::handle;

constexpr const char* kName = "MoE";

moiety_rank to_rank(Label label, handle value) {
  if (value.is_none()) return {};
  constexpr const char* kExpected = "a pair (rank, ranks)";
  if (!is_list_or_tuple(value)) refuse_type(label, kExpected, value);
  if (nb::len(value) != 2) refuse(PyExc_ValueError, label, kExpected, nb::repr(value).c_str());
  const moiety_rank rank{to_integer(label, value[0]), to_integer(label, value[1])};
  if (rank.count < 1) refuse(PyExc_ValueError, label, "of 1 or more ranks", nb::repr(value).c_str());
  return rank;
}

moiety_shared_expert to_shared_expert(Call& call, handle shared) {
  if (shared.is_none()) return {};
  const moiety_quantized* const w1 = quantized_in(shared.attr("w1"));
  const moiety_quantized* const w2 = quantized_in(shared.attr("w2"));
  return {.w1 = w1 != nullptr ? nullptr : call.input("shared.w1", shared.attr("w1")),
          .w2 = w2 != nullptr ? nullptr : call.input("shared.w2", shared.attr("w2")),
          .bias1 = call.optional_input("shared.bias1", shared.attr("bias1")),
          .bias2 = call.optional_input("shared.bias2", shared.attr("bias2")),
          .gate = call.optional_input("shared.gate", shared.attr("gate")),
          .quantized_w1 = w1,
          .quantized_w2 = w2};
}

class Layer {
 public:
  // From the fields of a moiety.MoE. `keeper` is the library that reads its arrays, and keeps them alive.
  Layer(handle moe, handle keeper) {
    Call call({keeper, nullptr, false}, kName);
    const auto array = [&](const char* name) { return call.optional_input(name, moe.attr(name)); };
    const auto option = [&](const char* name, auto convert) {
      return convert(call.label(name), moe.attr(name));
    };
    const moiety_layer_config config{
        .size = sizeof(config),
        .w1 = call.weights("w1", moe.attr("w1")),
        .w2 = call.weights("w2", moe.attr("w2")),
        .bias1 = array("bias1"),
        .bias2 = array("bias2"),
        .activation = option("activation", to_activation),
        .expert_activation = array("expert_activation"),
        .weight_on_input = to_flag(moe.attr("weight_on_input")),
        .router = to_router(kName, moe.attr("top_k"), moe.attr("score"), moe.attr("renormalize"),
                            moe.attr("groups"), moe.attr("top_groups"), moe.attr("scale")),
        .router_weight = array("router_weight"),
        .router_bias = array("router_bias"),
        .selection_bias = array("selection_bias"),
        .num_experts = option("num_experts", to_optional_positive),
        .shared = to_shared_expert(call, moe.attr("shared")),
        .first_expert = option("first_expert", to_integer),
        .expert_map = array("expert_map"),
        .expert_parallel = option("expert_parallel", to_rank),
        .tensor_parallel = option("tensor_parallel", to_rank),
        .max_workspace_bytes = static_cast<size_t>(option("max_workspace_bytes", to_optional_positive)),
        .max_sms = option("max_sms", to_max_sms),
        .batch_invariant = to_flag(moe.attr("batch_invariant")),
        .dtype = option("dtype", to_optional_dtype),
        .x_scale = call.optional_scale("x_scale", moe.attr("x_scale")),
        .hidden_scale = call.optional_scale("hidden_scale", moe.attr("hidden_scale")),
        .fast_accumulation = to_flag(moe.attr("fast_accumulation")),
    };
    moiety_layer* layer = nullptr;
    check(moiety_layer_create(&config, &layer));
    layer_.reset(layer);
  }

  const moiety_layer* get() const { return layer_.get(); }
  int64_t num_experts() const { return moiety_layer_num_experts(get()); }

  size_t prepare(handle max_tokens, handle out_dtype, handle weights_dtype) const {
    size_t bytes = 0;
    check(without_gil(moiety_layer_prepare, get(), to_integer({kName, "max_tokens"}, max_tokens),
                      to_optional_dtype({kName, "out_dtype"}, out_dtype),
                      to_optional_dtype({kName, "weights_dtype"}, weights_dtype), &bytes));
    return bytes;
  }

 private:
  std::unique_ptr<moiety_layer, decltype(&moiety_layer_destroy)> layer_{nullptr, moiety_layer_destroy};
};

// `trained` is among the arguments only for torch: the moiety.MoE, then its arrays that require grad.
nb::object run_layer(Context context, handle x, handle logits, handle ids, handle weights, handle x_scale,
                     handle out, handle workspace, handle layer, handle /*trained*/) {
  Call call(context, {kName, "x"}, x);
  moiety_layer_args args{
      .size = sizeof(args),
      .layer = nb::cast<const Layer&>(layer).get(),
      .x = call.first(),
      .logits = call.optional_input("logits", logits),
      .ids = call.optional_input("ids", ids),
      .weights = call.optional_input("weights", weights),
      .out = call.optional_out(out),
      .x_scale = call.optional_scale("x_scale", x_scale),
  };
  call.optional_workspace(workspace);
  return call.finish(args, moiety_layer_plan, moiety_layer_run, {&args.out});
}

nb::tuple to_pair(moiety_range range) { return nb::make_tuple(range.first, range.end); }

nb::tuple slice_experts(handle experts, handle rank) {
  constexpr const char* kOperation = "slice_experts";
  moiety_range range{};
  check(moiety_slice_experts(to_integer({kOperation, "experts"}, experts),
                             to_rank({kOperation, "rank"}, rank), &range));
  return to_pair(range);
}

nb::tuple slice_width(handle width, handle rank, handle activation, handle multiple) {
  constexpr const char* kOperation = "slice_width";
  const moiety_activation parsed = to_activation({kOperation, "activation"}, activation);
  moiety_width_slice slice{};
  check(moiety_slice_width(to_integer({kOperation, "width"}, width), &parsed,
                           to_rank({kOperation, "rank"}, rank),
                           to_positive({kOperation, "multiple"}, multiple), &slice));
  return nb::make_tuple(to_pair(slice.columns), to_pair(slice.rows[0]), to_pair(slice.rows[1]));
}

void check_ranks(handle expert_parallel, handle tensor_parallel) {
  for (const auto& [name, given] :
       {std::pair("expert_parallel", expert_parallel), {"tensor_parallel", tensor_parallel}}) {
    const moiety_rank rank = to_rank({kName, name}, given);
    if (!given.is_none() && (rank.index < 0 || rank.index >= rank.count))
      refuse(PyExc_ValueError, {kName, name}, "a rank below the number of ranks",
             std::to_string(rank.index) + " of " + std::to_string(rank.count));
  }
}

}  // namespace

void define_layer(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<handle, handle>())
      .def_prop_ro("num_experts", &Layer::num_experts)
      .def("prepare", &Layer::prepare, any, any, any);
  module.attr("layer") = nb::cast(Operation::of<run_layer>(kName));
  module.def("check_ranks", check_ranks, any, any);
  module.def("slice_experts", slice_experts, any, any);
  module.def("slice_width", slice_width, any, any, any, any);
}

}  // namespace moiety::python
