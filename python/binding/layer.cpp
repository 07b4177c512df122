#include "python/binding/layer.h"

#include <optional>

#include "moiety/layer.h"
#include "python/binding/operation.h"
#include "python/binding/projection.h"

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

class Layer {
 public:
  // From the settings among a call's arguments.
  explicit Layer(Call& call) {
    const moiety_layer_config config{
        .size = sizeof(config),
        .activation = call.option("activation"_arg, to_activation),
        .expert_activation = call.optional_input("expert_activation"_arg),
        .weight_on_input = call.flag("weight_on_input"_arg),
        .router = call.router(),
        .router_weight = call.optional_input("router_weight"_arg),
        .router_bias = call.optional_input("router_bias"_arg),
        .selection_bias = call.optional_input("selection_bias"_arg),
        .num_experts = call.option("num_experts"_arg, to_optional_positive),
        .shared = {.gate = call.optional_input("shared.gate"_arg)},
        .first_expert = call.option("first_expert"_arg, to_integer),
        .expert_map = call.optional_input("expert_map"_arg),
        .expert_parallel = call.option("expert_parallel"_arg, to_rank),
        .tensor_parallel = call.option("tensor_parallel"_arg, to_rank),
        .max_workspace_bytes =
            static_cast<size_t>(call.option("max_workspace_bytes"_arg, to_optional_positive)),
        .max_sms = call.max_sms(),
        .batch_invariant = call.flag("batch_invariant"_arg),
        .dtype = call.option("dtype"_arg, to_optional_dtype),
        .up = projection(call, Role::up),
        .down = projection(call, Role::down),
        .shared_up = projection(call, Role::shared_up),
        .shared_down = projection(call, Role::shared_down),
    };
    moiety_layer* layer = nullptr;
    check(moiety_layer_create(&config, &layer));
    layer_.reset(layer);
  }

  // For many calls. `keeper` is the library that reads the arrays, and keeps them alive.
  static Layer bind(const Operation& operation, handle keeper, const nb::tuple& arguments) {
    Call call({keeper, nullptr, false, operation.given(arguments)}, kName);
    return Layer(call);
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

  void prepare_backward(handle max_tokens, handle weights_dtype) const {
    check(without_gil(moiety_layer_prepare_backward, get(), to_integer({kName, "max_tokens"}, max_tokens),
                      to_optional_dtype({kName, "weights_dtype"}, weights_dtype)));
  }

 private:
  std::unique_ptr<moiety_layer, decltype(&moiety_layer_destroy)> layer_{nullptr, moiety_layer_destroy};
};

// The call brings either a layer that is bound already, or the settings of one.
nb::object run_layer(Call& call) {
  const handle bound = call["bound"_arg];
  const std::optional<Layer> own = bound.is_none() ? std::optional(Layer(call)) : std::nullopt;
  moiety_layer_args args{
      .size = sizeof(args),
      .layer = (own ? *own : nb::cast<const Layer&>(bound)).get(),
      .x = call.first(),
      .logits = call.optional_input("logits"_arg),
      .ids = call.optional_input("ids"_arg),
      .weights = call.optional_input("weights"_arg),
      .out = call.optional_out(),
      .x_scale = call.optional_scale("x_scale", call["own_x_scale"_arg]),
      .save = call.flag("save"_arg),
      .adapters = call.optional_input("adapters"_arg),
  };
  call.optional_workspace();
  if (args.save == 0) return call.finish(args, moiety_layer_plan, moiety_layer_run, {&args.out});
  return call.finish(args, moiety_layer_plan, moiety_layer_run,
                     {&args.out, &args.preactivation, &args.shared_preactivation, &args.saved_gate,
                      &args.saved_logits, &args.saved_ids, &args.saved_weights});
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
      .def_static("bind", &Layer::bind)
      .def_prop_ro("num_experts", &Layer::num_experts)
      .def("prepare", &Layer::prepare, any, any, any)
      .def("prepare_backward", &Layer::prepare_backward, any, any);
  define(module, kName, run_layer);
  module.def("check_ranks", check_ranks, any, any);
  module.def("slice_experts", slice_experts, any, any);
  module.def("slice_width", slice_width, any, any, any, any);
}

}  // namespace moiety::python
