#include "src/api/input_scales.h"

#include <algorithm>
#include <cmath>

namespace moiety::api {
namespace {

using enum DType;

InputScales read_single_in_place(Arguments& read, const char* name, const moiety_tensor& given) {
  const Tensor& scale = read.optional_scalars(name, &given);
  return {.values = {scale.data, 0, 0}, .block_columns = kMaxExtent, .type = scale.type};
}

// A value on the host is copied, so `read` does not keep its memory, which a layer may outlive.
InputScales read_single(Arguments& read, const char* name, const moiety_tensor& given) {
  if (const Tensor scale = read_flat(name, given, kFloats); scale.device == Device::cpu)
    return {.host_value = scale.vector().load(scale.type, 0), .block_columns = kMaxExtent, .type = fp32};
  return read_single_in_place(read, name, given);
}

InputScales read_float_scales(const Tensor& scales, const Input& input) {
  const i32 blocks = ceil_div(input.columns, kFp8Block);
  const bool by_row = scales.rank == 1 || (scales.rank == 2 && scales.shape[1] == 1);
  if (scales.shape[0] != input.rows || !(by_row || (scales.rank == 2 && scales.shape[1] == blocks))) {
    fail(MOIETY_BAD_VALUE, has_shape(scales), ", but ", has_shape(input.x), "; expected one value, [",
         input.rows, "] for rows, or [", input.rows, ", ", blocks, "] for blocks of ", kFp8Block);
  }
  return {.values = {scales.data, scales.strides[0], by_row ? 0 : scales.strides[1]},
          .block_columns = by_row ? kMaxExtent : kFp8Block,
          .type = scales.type};
}

// The length of flat scales does not tell the two FP4 formats apart.
void require_typed(const Tensor& scales, const Input& input, const char* layout) {
  if (scales.type != uint8 || input.type != e2m1x2) return;
  fail(MOIETY_BAD_TYPE, scales.name, " is ", layout,
       " and has dtype uint8; expected float8_e4m3fn for NVFP4, or float8_e8m0fnu for MXFP4");
}

InputScales read_byte_scales(const Tensor& scales, const Input& input, bool may_be_swizzled) {
  using namespace scale_layout;
  // Bytes are e8m0, unless there are as many as only NVFP4 has. Swizzled ones do not say.
  const bool untyped_nvfp4 = scales.type == uint8 && input.type == e2m1x2 && scales.rank == 2 &&
                             scales.shape[1] != ceil_div(input.columns, kMicroBlock);
  if (scales.rank == 1 && may_be_swizzled) require_typed(scales, input, "swizzled");
  const DType type = scales.type == e4m3 || untyped_nvfp4 ? e4m3 : e8m0;
  const i32 block = block_under(type);
  const scale_layout::Shape shape = scale_layout::Shape::of(input.rows, input.columns, block, false);
  if (scales.rank == 2 && scales.shape[0] == shape.rows && scales.shape[1] == shape.blocks)
    return {.values = scales.matrix(), .block_columns = block, .type = type};
  if (scales.type == e8m0 && is_fp8(input.type) && scales.rank == 2 && scales.shape[0] == input.rows &&
      scales.shape[1] == ceil_div(input.columns, kFp8Block)) {
    return {.values = scales.matrix(), .block_columns = kFp8Block, .type = e8m0};
  }
  if (may_be_swizzled && scales.rank == 1 && scales.shape[0] >= shape.padded_bytes()) {
    return {.values = {scales.data, 0, scales.strides[0]},
            .block_columns = block,
            .swizzled_bytes = scales.shape[0],
            .type = type};
  }
  fail(MOIETY_BAD_VALUE, has_shape(scales), ", but ", has_shape(input.x), "; expected [", shape.rows, ", ",
       shape.blocks, "] for blocks of ", block,
       may_be_swizzled ? concat(", or at least [", shape.padded_bytes(), "] swizzled") : "");
}

}  // namespace

bool is_single(const moiety_tensor& tensor) {
  if (kFloats.find(tensor.dtype) == none) return false;
  return tensor.ndim == 0 ||
         (tensor.ndim > 0 && tensor.shape != nullptr &&
          std::all_of(tensor.shape, tensor.shape + tensor.ndim, [](i64 extent) { return extent == 1; }));
}

Input read_input(Arguments& read, const moiety_tensor* given, bool rows_are_grouped) {
  if (rows_are_grouped) return read_grouped_input(read, "x", "x_scale", given, {{"M", "K"}});
  const Tensor& x = read.input("x", given, or_fp8(kFloats, given), {{"T", "H"}});
  return {x, x.type, x.shape[0], x.shape[1]};
}

Input read_grouped_input(Arguments& read, const char* name, const char* scale_name,
                         const moiety_tensor* given, const Shape& shape) {
  constexpr Types kFp8OrFp4{e4m3, e5m2, e2m1x2, uint8};
  const bool narrow = given != nullptr && kFp8OrFp4.find(given->dtype) != none;
  const Tensor& x = read.input(name, given, narrow ? kFp8OrFp4 : kFloats, shape);
  if (x.type != uint8 && x.type != e2m1x2) return {x, x.type, x.shape[0], x.shape[1], scale_name};
  if (x.shape[1] > kMaxExtent / 2)
    fail(MOIETY_BAD_VALUE, has_shape(x), "; expected at most ", kMaxExtent, " columns of FP4");
  return {x, e2m1x2, x.shape[0], 2 * x.shape[1], scale_name};
}

void require_quantized_for(const Tensor& x, const Tensor& w, DType codes) {
  if (!is_narrow(x.type) || codes != none) return;
  fail(MOIETY_BAD_TYPE, "x has dtype ", describe(x.type), ", but ", w.name, " has dtype ", describe(w.type),
       "; expected x in that dtype, or quantized weights");
}

InputScales read_input_scales(Arguments& read, const moiety_tensor* given, const Input& input,
                              bool rows_are_grouped) {
  if (given == nullptr) {
    if (input.type == e2m1x2)
      fail(MOIETY_BAD_VALUE, input.x.name, " is FP4, but ", input.scale_name,
           " is not given; expected its block scales");
    return {};
  }
  // One value may be that of the only row, which a plan for more rows must take like theirs.
  if (is_single(*given)) {
    return input.x.device == Device::cpu ? read_single_in_place(read, input.scale_name, *given)
                                         : read_single(read, input.scale_name, *given);
  }
  const Tensor& scales =
      read.input_of_any_rank(input.scale_name, *given, {fp32, bf16, fp16, e8m0, e4m3, uint8});
  return is_narrow(scales.type) ? read_byte_scales(scales, input, rows_are_grouped)
                                : read_float_scales(scales, input);
}

InputScales read_columnwise_scales(Arguments& read, const moiety_tensor& given, const Input& input) {
  const Tensor& scales = read.input(input.scale_name, &given, {e8m0, e4m3, uint8}, {{"bytes"}});
  require_typed(scales, input, "column-wise");
  return {.values = {scales.data, 0, scales.strides[0]},
          .block_columns = scale_layout::block_under(scales.type),
          .swizzled_bytes = scales.shape[0],
          .type = scales.type == e4m3 ? e4m3 : e8m0};
}

InputScales read_static_scale(Arguments& read, const char* name, const moiety_tensor* given,
                              const CheckedWeights& w) {
  if (given == nullptr) return {};
  if (!w.takes_fp8) {
    fail(MOIETY_BAD_VALUE, name, " is given, but ", w.stack.name,
         " is not in an FP8 format; expected none, or the weights as fp8, fp8_channel or fp8_block");
  }
  if (!is_single(*given))
    fail(MOIETY_BAD_VALUE, has_shape(read_any_rank(name, *given, kFloats)), "; expected one value");
  const InputScales scale = read_single(read, name, *given);
  // Rows are multiplied by its reciprocal, which a subnormal one does not have.
  if (scale.values.data == nullptr && !(scale.host_value > 0 && std::isnormal(scale.host_value)))
    fail(MOIETY_BAD_VALUE, name, " is ", scale.host_value,
         "; expected a positive, finite and normal float32");
  return scale;
}

InputScales read_x_scale(Arguments& read, const moiety_tensor* given, const Input& input,
                         const CheckedWeights& w, bool rows_are_grouped) {
  require_quantized_for(input.x, w.stack, w.codes);
  if (input.quantized()) return read_input_scales(read, given, input, rows_are_grouped);
  if (given != nullptr && !(w.takes_fp8 && is_single(*given))) {
    fail(MOIETY_BAD_VALUE, "x_scale is given, but x has dtype ", describe(input.type),
         "; expected a quantized x, or one static value with FP8 weights");
  }
  return read_static_scale(read, "x_scale", given, w);
}

}  // namespace moiety::api
