#include "python/binding/scales.h"

#include "moiety/quantized.h"
#include "python/binding/operation.h"

namespace moiety::python {
namespace {

template <auto kPlan, auto kRun>
nb::object swizzle(Call& call) {
  moiety_swizzle_args args{.size = sizeof(args),
                           .scales = call.first(),
                           .shapes = call.pairs("shapes", call["shapes"_arg]),
                           .out = call.optional_out(),
                           .columnwise = call.flag("columnwise"_arg),
                           .compact = call.flag("compact"_arg),
                           .block = call.option("block"_arg, to_positive)};
  return call.finish(args, kPlan, kRun, {&args.out});
}

nb::object quantize_mxfp8(Call& call) {
  moiety_mxfp8_args args{.size = sizeof(args),
                         .x = call.first(),
                         .offsets = call.optional_input("offsets"_arg),
                         .columnwise = call.flag("columnwise"_arg),
                         .swizzled = call.flag("swizzled"_arg)};
  return call.finish(args, moiety_quantize_mxfp8_plan, moiety_quantize_mxfp8_run,
                     {&args.values, &args.scales});
}

}  // namespace

void define_scales(nb::module_& module) {
  define(module, "swizzle_scales", swizzle<moiety_swizzle_scales_plan, moiety_swizzle_scales_run>);
  define(module, "unswizzle_scales", swizzle<moiety_unswizzle_scales_plan, moiety_unswizzle_scales_run>);
  define(module, "quantize_mxfp8", quantize_mxfp8);
}

}  // namespace moiety::python
