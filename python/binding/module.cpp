// moiety._native.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "python/binding/backward.h"
#include "python/binding/gradients.h"
#include "python/binding/layer.h"
#include "python/binding/operation.h"
#include "python/binding/options.h"
#include "python/binding/quantized.h"
#include "python/binding/signals.h"
#include "python/binding/tools.h"
#include "python/binding/view.h"

namespace moiety::python {
namespace {

using nb::handle;

nb::object grouped_gemm(Context context, handle x, handle w, handle offsets, handle bias, handle row_bias,
                        handle alpha, handle row_scale, handle activation, handle x_scale,
                        handle fast_accumulation, handle out, handle accumulate, handle out_dtype,
                        handle return_preactivation, handle workspace, handle tactic, handle max_sms) {
  Call call(context, {"grouped_gemm", "x"}, x);
  moiety_grouped_gemm_args args{
      .size = sizeof(args),
      .x = call.first(),
      .w = call.weights("w", w),
      .offsets = call.input("offsets", offsets),
      .out = call.optional_out(out),
      .bias = call.optional_input("bias", bias),
      .row_bias = call.optional_input("row_bias", row_bias),
      .alpha = call.optional_scale("alpha", alpha),
      .row_scale = call.optional_input("row_scale", row_scale),
      .activation = to_activation(call.label("activation"), activation),
      .out_dtype = to_optional_dtype(call.label("out_dtype"), out_dtype),
      .accumulate = to_flag(accumulate),
      .tactic = to_optional_name(call.label("tactic"), tactic),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
      .x_scale = call.optional_scale("x_scale", x_scale),
      .fast_accumulation = to_flag(fast_accumulation),
      .keep_preactivation = to_flag(return_preactivation),
  };
  // A result that is allocated here holds nothing to add to.
  if (args.accumulate != 0 && args.out == nullptr) {
    refuse(PyExc_ValueError, call.label("out"), "given when accumulate is true", "None");
  }
  call.optional_workspace(workspace);
  if (args.keep_preactivation != 0)
    return call.finish(args, moiety_grouped_gemm_plan, moiety_grouped_gemm_run,
                       {&args.out, &args.preactivation});
  return call.finish(args, moiety_grouped_gemm_plan, moiety_grouped_gemm_run, {&args.out});
}

nb::object route(Context context, handle logits, handle top_k, handle score, handle renormalize, handle bias,
                 handle groups, handle top_groups, handle scale, handle max_sms) {
  Call call(context, {"route", "logits"}, logits);
  moiety_route_args args{
      .size = sizeof(args),
      .logits = call.first(),
      .bias = call.optional_input("bias", bias),
      .router = to_router("route", top_k, score, renormalize, groups, top_groups, scale),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  return call.finish(args, moiety_route_plan, moiety_route_run, {&args.ids, &args.weights});
}

// The smaller of the two limits that are set; 0 if neither is.
size_t workspace_cap(Label label, handle max_bytes, size_t workspace_bytes) {
  const auto cap = static_cast<size_t>(to_optional_positive(label, max_bytes));
  return cap == 0 || workspace_bytes == 0 ? std::max(cap, workspace_bytes) : std::min(cap, workspace_bytes);
}

std::pair<nb::object, nb::object> tactic_pair(Label label, handle tactic) {
  if (tactic.is_none() || nb::isinstance<nb::str>(tactic)) return {nb::borrow(tactic), nb::borrow(tactic)};
  constexpr const char* kExpected = "a name or a pair (up, down)";
  if (!is_list_or_tuple(tactic)) refuse_type(label, kExpected, tactic);
  if (nb::len(tactic) != 2) refuse(PyExc_ValueError, label, kExpected, nb::repr(tactic).c_str());
  return {tactic[0], tactic[1]};
}

nb::object fused_moe(Context context, handle x, handle w1, handle w2, handle ids, handle weights,
                     handle activation, handle bias1, handle bias2, handle x_scale, handle hidden_scale,
                     handle fast_accumulation, handle first_expert, handle expert_map, handle weight_on_input,
                     handle expert_activation, handle batch_invariant, handle return_preactivation,
                     handle out, handle max_workspace_bytes, handle workspace, handle tactic,
                     handle max_sms) {
  Call call(context, {"fused_moe", "x"}, x);
  const auto [up_tactic, down_tactic] = tactic_pair(call.label("tactic"), tactic);
  moiety_fused_moe_args args{
      .size = sizeof(args),
      .x = call.first(),
      .w1 = call.weights("w1", w1),
      .w2 = call.weights("w2", w2),
      .ids = call.input("ids", ids),
      .weights = call.input("weights", weights),
      .out = call.optional_out(out),
      .bias1 = call.optional_input("bias1", bias1),
      .bias2 = call.optional_input("bias2", bias2),
      .expert_map = call.optional_input("expert_map", expert_map),
      .first_expert = to_integer(call.label("first_expert"), first_expert),
      .activation = to_activation(call.label("activation"), activation),
      .max_workspace_bytes = workspace_cap(call.label("max_workspace_bytes"), max_workspace_bytes,
                                           call.optional_workspace(workspace)),
      .up_tactic = to_optional_name(call.label("tactic[0]"), up_tactic),
      .down_tactic = to_optional_name(call.label("tactic[1]"), down_tactic),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
      .batch_invariant = to_flag(batch_invariant),
      .expert_activation = call.optional_input("expert_activation", expert_activation),
      .weight_on_input = to_flag(weight_on_input),
      .x_scale = call.optional_scale("x_scale", x_scale),
      .hidden_scale = call.optional_scale("hidden_scale", hidden_scale),
      .fast_accumulation = to_flag(fast_accumulation),
      .keep_preactivation = to_flag(return_preactivation),
  };
  if (args.keep_preactivation != 0)
    return call.finish(args, moiety_fused_moe_plan, moiety_fused_moe_run, {&args.out, &args.preactivation});
  return call.finish(args, moiety_fused_moe_plan, moiety_fused_moe_run, {&args.out});
}

nb::object permute(Context context, handle x, handle ids, handle num_experts, handle max_sms) {
  Call call(context, {"permute", "x"}, x);
  moiety_permute_args args{
      .size = sizeof(args),
      .x = call.first(),
      .ids = call.input("ids", ids),
      .num_experts = to_integer(call.label("num_experts"), num_experts),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  return call.finish(args, moiety_permute_plan, moiety_permute_run, {&args.out, &args.offsets, &args.rows});
}

nb::object combine(Context context, handle y, handle rows, handle weights, handle out, handle max_sms) {
  Call call(context, {"combine", "y"}, y);
  moiety_combine_args args{
      .size = sizeof(args),
      .y = call.first(),
      .rows = call.input("rows", rows),
      .weights = call.input("weights", weights),
      .out = call.optional_out(out),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  return call.finish(args, moiety_combine_plan, moiety_combine_run, {&args.out});
}

}  // namespace

NB_MODULE(_native, module) {
  // The libraries and activations that a program keeps in globals may well outlive this module.
  nb::set_leak_warnings(false);

  module.def("version", moiety_version);
  module.def("add_nvrtc_folder",
             [](const nb::bytes& folder) { check(moiety_add_nvrtc_folder(folder.c_str())); });

  nb::class_<View>(module, "View")
      .def(nb::init<const std::string&, nb::object>())
      .def(nb::init<const std::string&, nb::object, uintptr_t, std::pair<int32_t, int32_t>,
                    const std::string&, std::vector<int64_t>, std::vector<int64_t>, bool>())
      .def_prop_ro("writable", &View::writable);
  nb::class_<TorchTable>(module, "TorchTable")
      .def(nb::init<const nb::module_&>())
      .def("records_grad", &TorchTable::records_grad);
  // nanobind lets None through only where an argument says so.
  const auto any = nb::arg().none();
  nb::class_<Operation>(module, "Operation")
      .def_prop_ro("name", &Operation::name)
      .def("call", &Operation::call, nb::arg(), nb::arg(), any)
      .def("run", &Operation::run)
      .def("explain", &Operation::explain);
  const nb::class_<moiety_activation> parsed_activation(module, "ParsedActivation");

  module.def("parse_activation", parse_activation, any, any, any, any, any);
  define<grouped_gemm>(module, "grouped_gemm");
  define<route>(module, "route");
  define<fused_moe>(module, "fused_moe");
  define<permute>(module, "permute");
  define<combine>(module, "combine");
  define_backward(module);
  define_gradients(module);
  define_layer(module);
  define_quantized(module);
  define_tools(module);
  define_tuning(module);
  handle_signals_in_long_calls();
}

}  // namespace moiety::python
