#include "python/binding/gradients.h"

#include "moiety/training.h"
#include "python/binding/operation.h"
#include "python/binding/options.h"

namespace moiety::python {
namespace {

using nb::handle;

nb::object grouped_dglu(Context context, handle dy, handle w, handle offsets, handle preactivation,
                        handle activation, handle row_scale, handle alpha, handle beta, handle dy_scale,
                        handle workspace, handle tactic, handle max_sms) {
  Call call(context, {"grouped_dglu", "dy"}, dy);
  moiety_grouped_dglu_args args{
      .size = sizeof(args),
      .dy = call.first(),
      .w = call.weights("w", w),
      .offsets = call.input("offsets", offsets),
      .preactivation = call.input("preactivation", preactivation),
      .row_scale = call.optional_input("row_scale", row_scale),
      .alpha = call.optional_scale("alpha", alpha),
      .beta = call.optional_scale("beta", beta),
      .dy_scale = call.optional_scale("dy_scale", dy_scale),
      .activation = to_activation(call.label("activation"), activation),
      .tactic = to_optional_name(call.label("tactic"), tactic),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
      .all_outputs = 1,
  };
  call.optional_workspace(workspace);
  return call.finish(args, moiety_grouped_dglu_plan, moiety_grouped_dglu_run,
                     {&args.d_preactivation, &args.d_row_scale, &args.d_bias});
}

nb::object grouped_wgrad(Context context, handle dy, handle x, handle offsets, handle out, handle accumulate,
                         handle out_dtype, handle dy_scale, handle x_scale, handle columnwise,
                         handle swizzled, handle workspace, handle tactic, handle max_sms) {
  Call call(context, {"grouped_wgrad", "dy"}, dy);
  const bool separate = is_list_or_tuple(out);
  moiety_grouped_wgrad_args args{
      .size = sizeof(args),
      .dy = call.first(),
      .x = call.input("x", x),
      .offsets = call.input("offsets", offsets),
      .out = separate ? nullptr : call.optional_out(out),
      .separate_out = separate ? call.separate_out(out) : nullptr,
      .dy_scale = call.optional_scale("dy_scale", dy_scale),
      .x_scale = call.optional_scale("x_scale", x_scale),
      .columnwise = to_flag(columnwise),
      .swizzled = to_flag(swizzled),
      .out_dtype = to_optional_dtype(call.label("out_dtype"), out_dtype),
      .accumulate = to_flag(accumulate),
      .tactic = to_optional_name(call.label("tactic"), tactic),
      .max_sms = to_max_sms(call.label("max_sms"), max_sms),
  };
  call.optional_workspace(workspace);
  return call.finish(args, moiety_grouped_wgrad_plan, moiety_grouped_wgrad_run, {&args.out});
}

}  // namespace

void define_gradients(nb::module_& module) {
  define<grouped_dglu>(module, "grouped_dglu");
  define<grouped_wgrad>(module, "grouped_wgrad");
}

}  // namespace moiety::python
