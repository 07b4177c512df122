// From FP32 sums to an output value: row_scale * activation(x_scale * alpha * sum + bias). Families differ in
// how they hold the sums and move the result, never in this arithmetic.
#pragma once

#include "kernels/common/activations/slopes.h"
#include "kernels/common/steps/gemm.h"

namespace moiety {

// What one output column of one expert needs, loaded once for all its rows.
struct EpilogueColumn {
  GateRows weight_rows;  // when ungated, both are the column
  float alpha, gate_bias, up_bias;
  ActivationParams activation;  // set only if the spec has them for each expert
  float beta;                   // likewise, a gradient's
};

MOIETY_INLINE constexpr GateRows weight_rows_of(const GemmSpec& spec, i32 column, i32 columns) {
  return is_gated(spec.activation) ? gate_rows(spec.layout, column, columns) : GateRows{column, column};
}

// Bounds marks rows, but the sums of transposed weights run down their columns. So this looks along the
// marked rows for a weight that the decoders would misread.
MOIETY_INLINE bool column_has_nan(const GemmSpec& spec, const GemmParams& p, i32 expert, i32 column) {
  const Bounds& bounds = p.w_scales.bounds;
  if (!Bounds::marks_rows(spec.unit()) || !bounds.has_nan(expert)) return false;
  const Matrix units = p.w.stacked(spec.codes, expert);
  const auto exceeds = [](float value, float most) { return (bits_of(value) & ~kFloatSign) > bits_of(most); };
  for (i32 row = 0; row < p.k; ++row) {
    if (!bounds.has_nan(expert, row)) continue;
    const packed::Unit unit = spec.unit();
    const char* const start = packed::unit_at(units, row, column);
    const int own_row = row % packed::kRows, own_column = column % packed::kDepth;
    if (exceeds(decode(unit.codes, unit.code_at(start, own_row, own_column)), Bounds::kMostUnit)) return true;
    if (unit.form.scales == DType::none) continue;
    const int index = unit.index_of(own_row, own_column / unit.form.group);
    if (exceeds(load_scale(unit.form.scales, start + unit.scales(), index), Bounds::kMostUnit)) return true;
  }
  return false;
}

// The tensor-core kernels leave out of their loops the scales that hold for a whole sum. This is their
// product.
MOIETY_INLINE float sum_factor(const GemmSpec& spec, const GemmParams& p, i32 expert, i32 weight_row) {
  if (spec.transposed) {  // where there are factors of rows, the weights have taken them and the unit
    if (column_has_nan(spec, p, expert, weight_row)) return float_of(kFloatNan);
    return spec.form.row_factors ? 1 : p.w_scales.bounds.unit_for(spec.input, spec.unit(), expert);
  }
  float factor = spec.form.row_factors ? RowFactor::of(p.w_scales, spec.form, expert, weight_row) : 1;
  if (spec.is_block_scaled()) return factor;  // the tensor cores read the codes and scales as they are
  factor *= p.w_scales.bounds.unit_for(spec.input, spec.unit(), expert);
  if (Bounds::marks_rows(spec.unit()) && p.w_scales.bounds.has_nan(expert, weight_row))
    factor = float_of(kFloatNan);
  if (is_fp8(spec.input) && spec.x_scales == ScaleSpan::none) factor *= p.x_scales.single_or(1);
  return factor;
}

MOIETY_INLINE bool has_sum_factors(const GemmSpec& spec, const GemmParams& p, i32 expert) {
  if (spec.codes == DType::none) return false;
  if (spec.transposed && spec.form.row_factors)
    return Bounds::marks_rows(spec.unit()) && p.w_scales.bounds.has_nan(expert);
  if (spec.form.row_factors || spec.is_block_scaled()) return spec.form.row_factors;
  const Bounds& bounds = p.w_scales.bounds;
  if (!Bounds::marks_rows(spec.unit())) return sum_factor(spec, p, expert, 0) != 1;
  return bounds.unit_for(spec.input, spec.unit(), expert) != 1 || bounds.has_nan(expert);
}

// `column` must be in range.
MOIETY_INLINE EpilogueColumn load_column(const GemmSpec& spec, const GemmParams& p, i32 expert, i32 column) {
  EpilogueColumn terms{weight_rows_of(spec, column, p.columns), 1, 0, 0};
  if (spec.alpha != DType::none) {
    terms.alpha = p.alpha.data != nullptr ? p.alpha.load(spec.alpha, expert) : p.host_alpha;
  }
  if (spec.bias != DType::none) {
    terms.gate_bias = p.bias.load(spec.bias, expert, terms.weight_rows.gate);
    terms.up_bias = p.bias.load(spec.bias, expert, terms.weight_rows.up);
  }
  if (spec.expert_activation != DType::none) {
    const auto parameter = [&](i32 i) { return p.expert_activation.load(spec.expert_activation, expert, i); };
    terms.activation = {parameter(0), parameter(1), parameter(2)};
  }
  if (spec.gradient.beta != DType::none)
    terms.beta = p.beta.data != nullptr ? p.beta.load(spec.gradient.beta, expert) : p.host_beta;
  return terms;
}

struct GateAndUp {
  float gate, up;
};

// `row` must be in range. An ungated activation ignores `up`.
MOIETY_INLINE GateAndUp preactivate(const GemmSpec& spec, const GemmParams& p, const EpilogueColumn& column,
                                    i32 row, float gate, float up) {
  if (spec.alpha != DType::none) {
    gate *= column.alpha;
    up *= column.alpha;
  }
  if (spec.x_scale != DType::none && (!spec.joins_shared || p.x_scale.data != nullptr)) {
    const float scale = p.x_scale.load(spec.x_scale, row);
    gate *= scale;
    up *= scale;
  }
  if (spec.is_block_scaled() && spec.form.scales == DType::e4m3 && p.x_factors != nullptr) {
    const float factor = p.x_factors[p.row_of_x(spec, row)];
    gate *= factor;
    up *= factor;
  }
  if (spec.bias != DType::none) {
    gate += column.gate_bias;
    up += column.up_bias;
  }
  if (spec.row_bias != DType::none) {
    gate += p.row_bias.load(spec.row_bias, row, column.weight_rows.gate);
    up += p.row_bias.load(spec.row_bias, row, column.weight_rows.up);
  }
  return {gate, up};
}

MOIETY_INLINE const ActivationParams& parameters_of(const GemmSpec& spec, const GemmParams& p,
                                                    const EpilogueColumn& column) {
  return spec.expert_activation != DType::none ? column.activation : p.activation;
}

MOIETY_INLINE float row_scale_of(const GemmSpec& spec, const GemmParams& p, i32 row) {
  return spec.row_scale != DType::none ? p.row_scale.load(spec.row_scale, row) : 1;
}

MOIETY_INLINE float finish(const GemmSpec& spec, const GemmParams& p, const EpilogueColumn& column, i32 row,
                           GateAndUp z) {
  return activate(spec.activation, parameters_of(spec, p, column), z.gate, z.up) * row_scale_of(spec, p, row);
}

MOIETY_INLINE float finish(const GemmSpec& spec, const GemmParams& p, const EpilogueColumn& column, i32 row,
                           float gate, float up) {
  return finish(spec, p, column, row, preactivate(spec, p, column, row, gate, up));
}

MOIETY_INLINE void store_output(const GemmSpec& spec, const GemmParams& p, i32 row, i32 column, float value) {
  p.out.store(spec.output, row, column,
              spec.accumulate ? value + p.out.load(spec.output, row, column) : value);
}

// The preactivation as it is to be kept in `type`. A clamp's gradient jumps at its bound, so a value that
// rounding would move across it, or onto it from outside, is moved to the nearest one on its own side.
MOIETY_INLINE GateAndUp for_keeping(Activation kind, const ActivationParams& parameters, DType type,
                                    GateAndUp z) {
  if (type == DType::fp32 || (kind != Activation::swiglu && kind != Activation::swiglu_step)) return z;
  const u32 step = type == DType::bf16 ? 1U << 16 : 1U << 13;  // between neighbours, in a float's bits
  const auto on_its_side = [step](float value, float bound) {
    const u32 magnitude = bits_of(value) & ~kFloatSign, inner = bits_of(bound) & -step;
    const u32 kept = magnitude > bits_of(bound) ? greater(magnitude, inner + step) : lesser(magnitude, inner);
    return float_of(kept | (bits_of(value) & kFloatSign));
  };
  const float gate_bound = kind == Activation::swiglu ? parameters.limit : silu_inverse(parameters.limit);
  return {on_its_side(z.gate, gate_bound), on_its_side(z.up, parameters.limit)};
}

// Most models have no clamp, and can leave that out.
MOIETY_INLINE bool has_clamp(const ActivationParams& parameters) {
  return bits_of(parameters.limit) != kFloatInfinity;
}

// See GradientSpec.
struct Gradient {
  GateAndUp input;  // for out
  float kept_activation, row_sum;
};

// The columns of the preactivation, and of out, that belong to one of a gradient's sums.
MOIETY_INLINE constexpr GateRows gradient_columns(const GradientSpec& spec, i32 column, i32 columns) {
  return is_gated(spec.activation) ? gate_rows(spec.layout, column, columns) : GateRows{column, column};
}

// `z` is as it is stored. The caller may know that the activation `is_plain_swiglu`.
MOIETY_INLINE Gradient differentiate(const GemmSpec& spec, const GemmParams& p, const EpilogueColumn& column,
                                     float row_scale, float sum, GateAndUp z, bool is_plain = false) {
  const float r = spec.alpha != DType::none ? sum * column.alpha : sum;
  if (spec.gradient.beta != DType::none) z = {z.gate * column.beta, z.up * column.beta};
  const Slopes slopes =
      is_plain ? plain_swiglu_slopes(z.gate, z.up)
               : slopes_of(spec.gradient.activation, parameters_of(spec, p, column), z.gate, z.up);
  const float scaled = r * row_scale;
  return {{scaled * slopes.gate, scaled * slopes.up}, slopes.value * row_scale, r * slopes.value};
}

// All that one sum, or one gate and up, leads to, by single elements. Returns its part of the row's sum.
MOIETY_INLINE float store_all(const GemmSpec& spec, const GemmParams& p, const EpilogueColumn& terms, i32 row,
                              i32 column, float gate, float up) {
  if (!spec.gradient.present) {
    const GateAndUp z = preactivate(spec, p, terms, row, gate, up);
    if (spec.preactivation != DType::none) {
      const GateAndUp kept =
          for_keeping(spec.activation, parameters_of(spec, p, terms), spec.preactivation, z);
      p.preactivation.store(spec.preactivation, row, terms.weight_rows.gate, kept.gate);
      if (is_gated(spec.activation))
        p.preactivation.store(spec.preactivation, row, terms.weight_rows.up, kept.up);
    }
    store_output(spec, p, row, column, finish(spec, p, terms, row, z));
    return 0;
  }
  const GateRows at = gradient_columns(spec.gradient, column, p.columns);
  const Gradient gradient = differentiate(spec, p, terms, row_scale_of(spec, p, row), gate,
                                          {p.preactivation.load(spec.preactivation, row, at.gate),
                                           p.preactivation.load(spec.preactivation, row, at.up)});
  p.out.store(spec.output, row, at.gate, gradient.input.gate);
  if (is_gated(spec.gradient.activation)) p.out.store(spec.output, row, at.up, gradient.input.up);
  if (spec.gradient.keeps_activation)
    p.kept_activation.store(spec.output, row, column, gradient.kept_activation);
  return gradient.row_sum;
}

}  // namespace moiety
