#include "python/binding/backward.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "moiety/backward.h"
#include "python/binding/operation.h"
#include "python/binding/projection.h"

namespace moiety::python {
namespace {

using nb::handle;

int32_t to_needs(Label label, handle names) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"x", "w1", "w2", "weights", "bias1", "bias2", "lora1", "lora2"});
  constexpr auto kBits =
      std::to_array<int32_t>({MOIETY_D_X, MOIETY_D_W1, MOIETY_D_W2, MOIETY_D_WEIGHTS, MOIETY_D_BIAS1,
                              MOIETY_D_BIAS2, MOIETY_D_LORA1, MOIETY_D_LORA2});
  constexpr const char* kExpected =
      "a collection of names from x, w1, w2, weights, bias1, bias2, lora1 and lora2";
  if (!is_list_or_tuple(names) && PyAnySet_Check(names.ptr()) == 0) refuse_type(label, kExpected, names);
  int32_t needs = 0;
  for (const handle name : names) {
    if (!nb::isinstance<nb::str>(name)) refuse_type(label, kExpected, name);
    const auto* const found = std::ranges::find(kNames, to_name(label, name));
    if (found == kNames.end()) refuse(PyExc_ValueError, label, kExpected, nb::repr(name).c_str());
    needs |= kBits[found - kNames.begin()];
  }
  return needs;
}

// One name is for the two GEMMs.
nb::tuple to_tactic_triple(Label label, handle tactic) {
  if (tactic.is_none() || nb::isinstance<nb::str>(tactic)) return nb::make_tuple(tactic, tactic, nb::none());
  constexpr const char* kExpected = "a name or a triple (dglu, dx, wgrad)";
  if (!is_list_or_tuple(tactic)) refuse_type(label, kExpected, tactic);
  if (nb::len(tactic) != 3) refuse(PyExc_ValueError, label, kExpected, nb::repr(tactic).c_str());
  return nb::tuple(tactic);
}

// Of a stack, or of the first matrix of a list. With a single row or column there is no difference.
bool is_column_major(Call& call, Name name, const moiety_weights& w) {
  const moiety_tensor* const tensor =
      w.separate != nullptr ? call.input(name.text, call[name][0]) : w.stacked;
  if (tensor == nullptr || tensor->ndim < 2 || tensor->strides == nullptr) return false;
  const int32_t rows = tensor->ndim - 2;
  return std::ranges::find(tensor->shape, tensor->shape + rows, 0) == tensor->shape + rows &&
         tensor->shape[rows] > 1 && tensor->shape[rows + 1] > 1 && tensor->strides[rows] == 1 &&
         tensor->strides[rows + 1] != 1;
}

nb::object fused_moe_backward(Call& call) {
  const nb::tuple tactics = call.option("tactic"_arg, to_tactic_triple);
  moiety_fused_moe_backward_args args{
      .size = sizeof(args),
      .dout = call.first(),
      .x = call.input("x"_arg),
      .ids = call.input("ids"_arg),
      .weights = call.input("weights"_arg),
      .expert_map = call.optional_input("expert_map"_arg),
      .first_expert = call.option("first_expert"_arg, to_integer),
      .activation = call.option("activation"_arg, to_activation),
      .expert_activation = call.optional_input("expert_activation"_arg),
      .weight_on_input = call.flag("weight_on_input"_arg),
      .preactivation = call.input("preactivation"_arg),
      .needs = call.option("needs"_arg, to_needs),
      .dglu_tactic = to_optional_name(call.label("tactic[0]"), tactics[0]),
      .dx_tactic = to_optional_name(call.label("tactic[1]"), tactics[1]),
      .wgrad_tactic = to_optional_name(call.label("tactic[2]"), tactics[2]),
      .max_sms = call.max_sms(),
      .up = projection(call, Role::up),
      .down = projection(call, Role::down),
      .adapters = call.optional_input("adapters"_arg),
  };
  if ((args.needs & MOIETY_D_W1) != 0) args.d_w1 = call.optional_output("w1_grad"_arg, 1);
  if ((args.needs & MOIETY_D_W2) != 0) args.d_w2 = call.optional_output("w2_grad"_arg, 2);
  args.accumulate = (args.d_w1 != nullptr ? MOIETY_D_W1 : 0) | (args.d_w2 != nullptr ? MOIETY_D_W2 : 0);
  args.column_major =
      call.allocate_transposed((is_column_major(call, "w1"_arg, args.up->w) ? MOIETY_D_W1 : 0) |
                               (is_column_major(call, "w2"_arg, args.down->w) ? MOIETY_D_W2 : 0));
  call.optional_workspace();
  return call.finish(args, moiety_fused_moe_backward_plan, moiety_fused_moe_backward_run,
                     {&args.d_x, &args.d_w1, &args.d_w2, &args.d_weights, &args.d_bias1, &args.d_bias2,
                      &args.d_lora1.a, &args.d_lora1.b, &args.d_gate_lora1.a, &args.d_gate_lora1.b,
                      &args.d_up_lora1.a, &args.d_up_lora1.b, &args.d_lora2.a, &args.d_lora2.b});
}

nb::object route_backward(Call& call) {
  moiety_route_backward_args args{
      .size = sizeof(args),
      .d_weights = call.first(),
      .logits = call.input("logits"_arg),
      .ids = call.input("ids"_arg),
      .router = call.scoring(),
      .max_sms = call.max_sms(),
  };
  call.optional_workspace();
  return call.finish(args, moiety_route_backward_plan, moiety_route_backward_run, {&args.d_logits});
}

nb::object grouped_sum(Call& call) {
  moiety_grouped_sum_args args{
      .size = sizeof(args),
      .y = call.first(),
      .offsets = call.input("offsets"_arg),
      .max_sms = call.max_sms(),
  };
  call.optional_workspace();
  return call.finish(args, moiety_grouped_sum_plan, moiety_grouped_sum_run, {&args.out});
}

}  // namespace

void define_backward(nb::module_& module) {
  define(module, "fused_moe_backward", fused_moe_backward);
  define(module, "route_backward", route_backward);
  define(module, "grouped_sum", grouped_sum);
}

}  // namespace moiety::python
