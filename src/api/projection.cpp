#include "src/api/projection.h"

#include "src/api/fp8_copy.h"
#include "src/api/guard.h"

namespace moiety::api {
namespace {

bool decodes_to_fp8(i64 precision, const CheckedWeights& w) {
  return precision == MOIETY_PRECISION_FP8 &&
         packed::fp8_decoding({w.codes, w.form}) != packed::Fp8Decoding::none;
}

// A shared expert is often kept in more bits than the routed ones, so it may go without FP4.
DType read_precision(i64 given, const CheckedWeights& w, bool is_shared) {
  if (given < MOIETY_PRECISION_DEFAULT || given > MOIETY_PRECISION_FP4)
    fail(MOIETY_BAD_VALUE, "the precision of ", w.stack.name, " is ", given, "; expected a moiety_precision");
  const bool is_fp4 = w.codes == DType::e2m1x2;
  if (given == MOIETY_PRECISION_FP4 && !is_fp4 && !is_shared) {
    fail(MOIETY_BAD_VALUE, "precision is 'fp4', but ", w.stack.name, " holds ", describe(w.stack.type),
         "; expected mxfp4 or nvfp4 weights, or another precision");
  }
  if (decodes_to_fp8(given, w)) return DType::e4m3;
  if (!w.form.in_order) return DType::none;
  if (given == MOIETY_PRECISION_FP4 && is_fp4) return DType::e2m1x2;
  return given == MOIETY_PRECISION_FP8 && w.form.scales == DType::e8m0 ? DType::e4m3 : DType::none;
}

}  // namespace

bool is_empty(const moiety_projection& parts) {
  const auto& [stacked, separate, quantized] = parts.w;
  return stacked == nullptr && separate == nullptr && quantized == nullptr && parts.bias == nullptr &&
         parts.input_scale == nullptr && parts.fast_accumulation == 0 && parts.precision == 0 &&
         !has_lora(parts) && parts.fp8_copy == nullptr;
}

moiety_projection either_form(const char* name, const moiety_projection* projection,
                              const moiety_projection& parts) {
  if (projection == nullptr) return parts;
  if (!is_empty(parts)) {
    fail(MOIETY_BAD_VALUE, name, " is given, and so is one of the fields that it stands for",
         "; expected the projection or its parts");
  }
  return whole(name, projection);
}

CheckedProjection read_projection(Arguments& read, const ops::ProjectionNames& names,
                                  const moiety_projection& given, const ExpectedProjection& expected) {
  const bool single = expected.shape.extents.size() == 2;
  const CheckedWeights w = single ? read.one_expert(names.w, given.w, *expected.model, expected.shape)
                                  : read.weights(names.w, given.w, expected.model, expected.shape);
  const Tensor& stack = w.stack;
  const i32 experts = single ? 1 : stack.shape[0];
  const i32 n = stack.shape[stack.rank - 2];
  const i32 k = stack.shape[stack.rank - 1];

  const Input* const input = expected.input;
  const InputScales scales = input != nullptr
                                 ? read_x_scale(read, given.input_scale, *input, w, expected.rows_are_grouped)
                                 : read_static_scale(read, names.input_scale, given.input_scale, w);
  const bool comes_quantized = input != nullptr && input->quantized();
  require_pairs(stack, expected.activation);
  const Tensor& bias = single
                           ? read.optional_input(names.bias, given.bias, kFloats, {{n}, {&stack}})
                           : read.optional_input(names.bias, given.bias, kFloats, {{experts, n}, {&stack}});

  if (single && has_lora(given))
    fail(MOIETY_BAD_VALUE, names.lora.name, " is given, but a shared expert takes no adapter; expected none");
  const CheckedLora lora = has_lora(given) ? read_lora(read, names.lora, given, stack, expected.model,
                                                       expected.activation, expected.layout)
                                           : CheckedLora{};

  ops::Projection problem{.experts = experts,
                          .n = n,
                          .k = k,
                          .storage = w.storage,
                          .separate = w.separate(),
                          .codes = w.codes,
                          .form = w.form,
                          .bias = bias.type,
                          .static_scale = scales.present(),
                          .fast_accumulation = given.fast_accumulation != 0 &&
                                               (w.form.is_fp8() || decodes_to_fp8(given.precision, w)),
                          .precision = read_precision(given.precision, w, single),
                          .lora = lora.problem,
                          .places = w.weights.scales.order.places,
                          .may_quantize = given.precision == MOIETY_PRECISION_FP8 && w.codes == DType::none &&
                                          bytes_of(stack.type) == 2};
  if (comes_quantized) problem.take_input_scales(scales);
  std::byte* const fp8_copy = given.fp8_copy != nullptr
                                  ? read_fp8_copy(read, names.fp8_copy, given.fp8_copy, stack, problem)
                                  : nullptr;
  return {problem,
          {.weights = w.weights,
           .bias = single ? Matrix{bias.data, 0, bias.strides[0]} : bias.matrix(),
           .input_scales = scales,
           .lora = lora.operands,
           .fp8_copy = fp8_copy},
          stack,
          bias};
}

}  // namespace moiety::api
