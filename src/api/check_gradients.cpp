#include "src/api/check_gradients.h"

#include "src/api/activation.h"
#include "src/api/projection.h"

namespace moiety::api {
namespace {

struct CheckedRows {
  ops::RowsForm form;
  ops::ScaledRows rows;
};

CheckedRows read_rows(Arguments& read, const Input& input, const moiety_tensor* scale,
                      bool columnwise = false, bool swizzled = false) {
  if (scale != nullptr && !input.quantized()) {
    fail(MOIETY_BAD_VALUE, input.scale_name, " is given, but ", input.x.name, " has dtype ",
         describe(input.type), "; expected FP8 or FP4");
  }
  columnwise = columnwise && scale != nullptr;
  const InputScales scales =
      columnwise ? read_columnwise_scales(read, *scale, input) : read_input_scales(read, scale, input, true);
  return {{input.type, row_storage_of(input.x), columnwise, scales.type == DType::e8m0},
          {input.x.matrix(), scales, swizzled}};
}

// Flat scales have three layouts of much the same length, so the caller must say which.
CheckedRows read_wgrad_rows(Arguments& read, const Input& input, const moiety_tensor* scale,
                            const moiety_grouped_wgrad_args& args) {
  const CheckedRows checked = read_rows(read, input, scale, args.columnwise != 0, args.swizzled != 0);
  if (scale == nullptr || args.columnwise != 0) return checked;
  const bool flat = scale->ndim == 1 && is_narrow(checked.rows.scales.type);
  if (flat && args.swizzled == 0) {
    fail(MOIETY_BAD_VALUE, input.scale_name,
         " is flat, but neither columnwise nor swizzled is set; expected the layout that it was made with");
  }
  if (!flat && args.swizzled != 0)
    fail(MOIETY_BAD_VALUE, "swizzled is set, but ", input.scale_name, " is not flat bytes; expected them");
  return checked;
}

void require_bfloat16(const Tensor& plain, const Tensor& quantized) {
  if (plain.type == DType::bf16) return;
  fail(MOIETY_BAD_TYPE, plain.name, " has dtype ", describe(plain.type), ", but ", quantized.name,
       " is quantized; expected bfloat16, to which that is decoded");
}

void require_partners(const Input& dy, const Input& x) {
  if (dy.quantized() && x.quantized()) return;
  if (dy.quantized()) return require_bfloat16(x.x, dy.x);
  if (x.quantized()) return require_bfloat16(dy.x, x.x);
  Types::like(dy.x).check("x", public_dtype(x.type));
}

}  // namespace

Call<ops::GroupedDglu> check(const moiety_grouped_dglu_args& args, Phase phase) {
  const CheckedActivation activation = read_activation(args.activation, Activation::swiglu);
  Arguments read(phase);
  const Input dy = read_grouped_input(read, "dy", "dy_scale", args.dy, {{"M", "H"}});
  const CheckedProjection w =
      read_projection(read, ops::kOnlyProjection, {.w = args.w},
                      {.shape = {{"E", dy.columns, "I"}, {&dy.x}}, .model = dy.model()});
  if (dy.quantized() && !w.problem.quantized()) require_bfloat16(w.stack, dy.x);
  const CheckedRows rows = read_rows(read, dy, args.dy_scale);
  const auto [groups, hidden, width] = w.stack.shape;
  const bool gated = is_gated(activation.kind);
  if (gated && width > kMaxExtent / 2)
    fail(MOIETY_BAD_VALUE, has_shape(w.stack), "; expected at most ", kMaxExtent / 2, " columns");
  const i32 columns = gated ? 2 * width : width;
  const Tensor& offsets = read.input("offsets", args.offsets, kIndices, {{groups}, {&w.stack}});
  const Tensor& z =
      read.input("preactivation", args.preactivation, kFloats, {{dy.rows, columns}, {&dy.x, &w.stack}});
  const Tensor& row_scale = read.optional_input("row_scale", args.row_scale, kFloats, {{dy.rows}, {&dy.x}});
  const ops::ExpertScalars alpha = read_expert_scalars(read, "alpha", args.alpha, w.stack);
  const ops::ExpertScalars beta = read_expert_scalars(read, "beta", args.beta, w.stack);

  const DType type = dy.usual_output();
  const Tensor& out =
      read.output("d_preactivation", args.d_preactivation, {type}, type, {{dy.rows, columns}, {&z}});
  const auto sums = [&](const char* name, const moiety_tensor* given, const Shape& shape) -> const Tensor& {
    if (given == nullptr && args.all_outputs == 0) return Arguments::kAbsent;
    return read.output(name, given, {DType::fp32}, DType::fp32, shape);
  };
  const Tensor& d_row_scale = sums("d_row_scale", args.d_row_scale, {{dy.rows}, {&dy.x}});
  const Tensor& d_bias = sums("d_bias", args.d_bias, {{groups, columns}, {&w.stack, &z}});

  const GemmSpec spec{.input = type,
                      .output = type,
                      .alpha = alpha.kernel_type(),
                      .row_scale = row_scale.type,
                      .out_storage = row_storage_of(out, z),
                      .preactivation = z.type,
                      .gradient = {.present = true,
                                   .activation = activation.kind,
                                   .layout = activation.layout,
                                   .beta = beta.kernel_type(),
                                   .sums_rows = d_row_scale.type != DType::none}};
  return {{.device = dy.x.device,
           .rows = dy.rows,
           .w = w.problem,
           .spec = spec,
           .dy = rows.form,
           .alpha_source = alpha.source,
           .beta_source = beta.source,
           .sums_columns = d_bias.type != DType::none},
          {.rows = dy.rows,
           .dy = rows.rows,
           .w = w.operands,
           .offsets = offsets.index_vector(),
           .preactivation = z.matrix(),
           .d_preactivation = out.matrix(),
           .d_row_scale = d_row_scale.matrix(),
           .d_bias = d_bias.matrix(),
           .row_scale = row_scale.vector(),
           .alpha = alpha,
           .beta = beta,
           .activation = activation.params}};
}

Call<ops::GroupedWgrad> check(const moiety_grouped_wgrad_args& args, Phase phase) {
  const SeparateExperts* const separate = args.separate_out;
  if (args.out != nullptr && separate != nullptr)
    fail(MOIETY_BAD_VALUE, "both out and separate_out are given; expected at most one");
  if (args.accumulate != 0 && args.out == nullptr && separate == nullptr)
    fail(MOIETY_BAD_VALUE, "accumulate is set, but out is not given; expected an out to add to");

  if (args.precision != MOIETY_PRECISION_DEFAULT && args.precision != MOIETY_PRECISION_FP8)
    fail(MOIETY_BAD_VALUE, "precision is neither the default nor 'fp8'; expected one of those");

  Arguments read(phase);
  const Input dy = read_grouped_input(read, "dy", "dy_scale", args.dy, {{"M", "N"}});
  const Input x = read_grouped_input(read, "x", "x_scale", args.x, {{dy.rows, "K"}, {&dy.x}});
  require_partners(dy, x);
  const CheckedRows dy_rows = read_wgrad_rows(read, dy, args.dy_scale, args);
  const CheckedRows x_rows = read_wgrad_rows(read, x, args.x_scale, args);
  const Tensor& offsets = read.input("offsets", args.offsets, kIndices, {{"E"}});
  const i32 groups = offsets.shape[0];
  if (groups > kMaxExperts)
    fail(MOIETY_BAD_VALUE, has_shape(offsets), "; expected at most ", kMaxExperts, " experts");

  const Tensor asked{.name = "out_dtype", .type = read_dtype("out_dtype", args.out_dtype, DType::none)};
  const bool typed = asked.type != DType::none;
  const Types types = typed ? Types::like(asked) : kFloats;
  const Shape shape{{groups, dy.columns, x.columns}, {&offsets, &dy.x, &x.x}};
  const Tensor& out = separate != nullptr ? read.separate_output("out", *separate, types, shape)
                                          : read.output("out", args.out, types,
                                                        typed ? asked.type : dy.usual_output(), shape);

  return {{.device = dy.x.device,
           .rows = dy.rows,
           .groups = groups,
           .n = dy.columns,
           .k = x.columns,
           .dy = dy_rows.form,
           .x = x_rows.form,
           .output = out.type,
           .out_storage = separate != nullptr ? separate->storage() : storage_of(out),
           .separate_out = separate != nullptr,
           .accumulate = args.accumulate != 0,
           .may_quantize = args.precision == MOIETY_PRECISION_FP8 && !dy.quantized() && !x.quantized()},
          {dy.rows, dy_rows.rows, x_rows.rows, offsets.index_vector(),
           separate != nullptr ? separate->weights() : ops::Weights{out.experts()}}};
}

}  // namespace moiety::api
