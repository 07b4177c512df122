// From FP32 sums to an output value: row_scale * activation(x_scale * alpha * sum + bias). Families differ in
// how they hold the sums and move the result, never in this arithmetic.
#pragma once

#include "kernels/common/gemm.h"

namespace moiety {

// What one output column of one expert needs, loaded once for all its rows.
struct EpilogueColumn {
  GateRows weight_rows;  // when ungated, both are the column
  float alpha, gate_bias, up_bias;
  ActivationParams activation;  // set only if the spec has them for each expert
};

MOIETY_INLINE constexpr GateRows weight_rows_of(const GemmSpec& spec, i32 column, i32 columns) {
  return is_gated(spec.activation) ? gate_rows(spec.layout, column, columns) : GateRows{column, column};
}

// The tensor-core kernels leave out of their loops the scales that hold for a whole sum. This is their
// product.
MOIETY_INLINE float sum_factor(const GemmSpec& spec, const GemmParams& p, i32 expert, i32 weight_row) {
  float factor = spec.form.row_factors ? RowScales(p.w_scales, expert, weight_row).factor() : 1;
  if (spec.form.scales != DType::none) factor *= p.w_scales.unit_for(spec.input, spec.codes);
  if (is_fp8(spec.input) && spec.x_scales == ScaleSpan::none) factor *= p.x_scales.single_or(1);
  return factor;
}

MOIETY_INLINE bool has_sum_factors(const GemmSpec& spec, const GemmParams& p) {
  return spec.codes != DType::none && (spec.form.row_factors || sum_factor(spec, p, 0, 0) != 1);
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
  return terms;
}

// `row` must be in range. An ungated activation ignores `up`.
MOIETY_INLINE float finish(const GemmSpec& spec, const GemmParams& p, const EpilogueColumn& column, i32 row,
                           float gate, float up) {
  if (spec.alpha != DType::none) {
    gate *= column.alpha;
    up *= column.alpha;
  }
  if (spec.x_scale != DType::none) {
    const float scale = p.x_scale.load(spec.x_scale, row);
    gate *= scale;
    up *= scale;
  }
  if (spec.bias != DType::none) {
    gate += column.gate_bias;
    up += column.up_bias;
  }
  if (spec.row_bias != DType::none) {
    gate += p.row_bias.load(spec.row_bias, row, column.weight_rows.gate);
    up += p.row_bias.load(spec.row_bias, row, column.weight_rows.up);
  }
  const ActivationParams& parameters =
      spec.expert_activation != DType::none ? column.activation : p.activation;
  const float value = activate(spec.activation, parameters, gate, up);
  return spec.row_scale != DType::none ? value * p.row_scale.load(spec.row_scale, row) : value;
}

MOIETY_INLINE void store_output(const GemmSpec& spec, const GemmParams& p, i32 row, i32 column, float value) {
  p.out.store(spec.output, row, column,
              spec.accumulate ? value + p.out.load(spec.output, row, column) : value);
}

}  // namespace moiety
