#include "python/binding/backward.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "moiety/backward.h"
#include "python/binding/operation.h"
#include "python/binding/options.h"

namespace moiety::python {
namespace {

using nb::handle;

int32_t to_needs(Label label, handle names) {
  // In the order of moiety_gradient.
  constexpr auto kNames = std::to_array<std::string_view>({"x", "w1", "w2", "weights", "bias1", "bias2"});
  constexpr const char* kExpected = "a collection of names from x, w1, w2, weights, bias1 and bias2";
  if (!is_list_or_tuple(names) && PyAnySet_Check(names.ptr()) == 0) refuse_type(label, kExpected, names);
  int32_t needs = 0;
  for (const handle name : names) {
    if (!nb::isinstance<nb::str>(name)) refuse_type(label, kExpected, name);
    const auto* const found = std::ranges::find(kNames, to_name(label, name));
    if (found == kNames.end()) refuse(PyExc_ValueError, label, kExpected, nb::repr(name).c_str());
    needs |= 1 << (found - kNames.begin());
  }
  return needs;
}

// One name is for the two GEMMs.
nb::tuple tactic_triple(Label label, handle tactic) {
  if (tactic.is_none() || nb::isinstance<nb::str>(tactic)) return nb::make_tuple(tactic, tactic, nb::none());
  constexpr const char* kExpected = "a name or a triple (dglu, dx, wgrad)";
  if (!is_list_or_tuple(tactic)) refuse_type(label, kExpected, tactic);
  if (nb::len(tactic) != 3) refuse(PyExc_ValueError, label, kExpected, nb::repr(tactic).c_str());
  return nb::tuple(tactic);
}

// Of a stack, or of the first matrix of a list. With a single row or column there is no difference.
bool is_column_major(Call& call, const char* argument, handle given, const moiety_weights& w) {
  const moiety_tensor* const tensor = w.separate != nullptr ? call.input(argument, given[0]) : w.stacked;
  if (tensor == nullptr || tensor->ndim < 2 || tensor->strides == nullptr) return false;
  const int32_t rows = tensor->ndim - 2;
  return std::ranges::find(tensor->shape, tensor->shape + rows, 0) == tensor->shape + rows &&
         tensor->shape[rows] > 1 && tensor->shape[rows + 1] > 1 && tensor->strides[rows] == 1 &&
         tensor->strides[rows + 1] != 1;
}

nb::object fused_moe_backward(Context context, handle dout, handle x, handle w1, handle w2, handle ids,
                              handle weights, handle preactivation, handle activation, handle bias1,
                              handle bias2, handle first_expert, handle expert_map, handle weight_on_input,
                              handle expert_activation, handle needs, handle workspace, handle tactic,
                              handle max_sms) {
  Call call(context, {"fused_moe_backward", "dout"}, dout);
  const nb::tuple tactics = tactic_triple(call.label("tactic"), tactic);
  moiety_fused_moe_backward_args args{
      .size = sizeof(args),
      .dout = call.first(),
      .x = call.input("x", x),
      .w1 = call.weights("w1", w1),
      .w2 = call.weights("w2", w2),
      .ids = call.input("ids", ids),
      .weights = call.input("weights", weights),
      .bias1 = call.optional_input("bias1", bias1),
      .bias2 = call.optional_input("bias2", bias2),
      .expert_map = call.optional_input("expert_map", expert_map),
      .first_expert = to_integer(call.label("first_expert"), first_expert),
      .activation = to_activation(call.label("activation"), activation),
      .expert_activation = call.optional_input("expert_activation", expert_activation),
      .weight_on_input = to_flag(weight_on_input),
      .preactivation = call.input("preactivation", preactivation),
      .needs = to_needs(call.label("needs"), needs),
      .dglu_tactic = to_optional_name(call.label("tactic[0]"), tactics[0]),
      .dx_tactic = to_optional_name(call.label("tactic[1]"), tactics[1]),
      .wgrad_tactic = to_optional_name(call.label("tactic[2]"), tactics[2]),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  args.column_major = call.allocate_transposed((is_column_major(call, "w1", w1, args.w1) ? MOIETY_D_W1 : 0) |
                                               (is_column_major(call, "w2", w2, args.w2) ? MOIETY_D_W2 : 0));
  call.optional_workspace(workspace);
  return call.finish(args, moiety_fused_moe_backward_plan, moiety_fused_moe_backward_run,
                     {&args.d_x, &args.d_w1, &args.d_w2, &args.d_weights, &args.d_bias1, &args.d_bias2});
}

nb::object route_backward(Context context, handle d_weights, handle logits, handle ids, handle score,
                          handle renormalize, handle scale, handle workspace, handle max_sms) {
  Call call(context, {"route_backward", "d_weights"}, d_weights);
  const nb::int_ unread(1);
  moiety_route_backward_args args{
      .size = sizeof(args),
      .d_weights = call.first(),
      .logits = call.input("logits", logits),
      .ids = call.input("ids", ids),
      .router = to_router("route_backward", unread, score, renormalize, unread, unread, scale),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  call.optional_workspace(workspace);
  return call.finish(args, moiety_route_backward_plan, moiety_route_backward_run, {&args.d_logits});
}

nb::object grouped_sum(Context context, handle y, handle offsets, handle workspace, handle max_sms) {
  Call call(context, {"grouped_sum", "y"}, y);
  moiety_grouped_sum_args args{
      .size = sizeof(args),
      .y = call.first(),
      .offsets = call.input("offsets", offsets),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  call.optional_workspace(workspace);
  return call.finish(args, moiety_grouped_sum_plan, moiety_grouped_sum_run, {&args.out});
}

}  // namespace

void define_backward(nb::module_& module) {
  define<fused_moe_backward>(module, "fused_moe_backward");
  define<route_backward>(module, "route_backward");
  define<grouped_sum>(module, "grouped_sum");
}

}  // namespace moiety::python
