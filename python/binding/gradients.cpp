#include "python/binding/gradients.h"

#include "moiety/training.h"
#include "python/binding/operation.h"

namespace moiety::python {
namespace {

nb::object grouped_dglu(Call& call) {
  moiety_grouped_dglu_args args{
      .size = sizeof(args),
      .dy = call.first(),
      .w = call.weights("w", call["w"_arg]),
      .offsets = call.input("offsets"_arg),
      .preactivation = call.input("preactivation"_arg),
      .row_scale = call.optional_input("row_scale"_arg),
      .alpha = call.optional_scale("alpha"_arg),
      .beta = call.optional_scale("beta"_arg),
      .dy_scale = call.optional_scale("dy_scale"_arg),
      .activation = call.option("activation"_arg, to_activation),
      .tactic = call.option("tactic"_arg, to_optional_name),
      .max_sms = call.max_sms(),
      .all_outputs = 1,
  };
  call.optional_workspace();
  return call.finish(args, moiety_grouped_dglu_plan, moiety_grouped_dglu_run,
                     {&args.d_preactivation, &args.d_row_scale, &args.d_bias});
}

nb::object grouped_wgrad(Call& call) {
  const bool separate = is_list_or_tuple(call["out"_arg]);
  moiety_grouped_wgrad_args args{
      .size = sizeof(args),
      .dy = call.first(),
      .x = call.input("x"_arg),
      .offsets = call.input("offsets"_arg),
      .out = separate ? nullptr : call.optional_out(),
      .separate_out = separate ? call.separate_out() : nullptr,
      .dy_scale = call.optional_scale("dy_scale"_arg),
      .x_scale = call.optional_scale("x_scale"_arg),
      .columnwise = call.flag("columnwise"_arg),
      .swizzled = call.flag("swizzled"_arg),
      .out_dtype = call.option("out_dtype"_arg, to_optional_dtype),
      .accumulate = call.flag("accumulate"_arg),
      .tactic = call.option("tactic"_arg, to_optional_name),
      .max_sms = call.max_sms(),
      .precision = call.option("precision"_arg, to_precision),
  };
  call.optional_workspace();
  return call.finish(args, moiety_grouped_wgrad_plan, moiety_grouped_wgrad_run, {&args.out});
}

// The first argument only stands for the weights, which may be a list.
nb::object fp8_copy(Call& call) {
  moiety_fp8_copy_args args{.size = sizeof(args),
                            .w = call.weights("w", call["w"_arg]),
                            .out = call.optional_out(),
                            .max_sms = call.max_sms()};
  return call.finish(args, moiety_fp8_copy_plan, moiety_fp8_copy_run, {&args.out});
}

}  // namespace

void define_gradients(nb::module_& module) {
  define(module, "grouped_dglu", grouped_dglu);
  define(module, "grouped_wgrad", grouped_wgrad);
  define(module, "fp8_copy", fp8_copy);
}

}  // namespace moiety::python
