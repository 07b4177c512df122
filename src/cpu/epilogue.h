// From a block's sums to its outputs. The optional terms are first staged as contiguous FP32, with neutral
// values for those absent, so that the shared arithmetic runs under a constant spec and is vectorised.
#pragma once

#include "src/cpu/gradient_epilogue.h"
#include "src/cpu/staged_columns.h"

namespace moiety::cpu::MOIETY_ISA::epilogue {

struct alignas(kCacheLine) Stage {
  Pairs bias, row_bias, deinterleaved, preactivation;
  float outputs[kMaxBlockWidth];
  GateRows weight_rows[kMaxBlockWidth];
  float alpha, x_scale, row_scale;
  ActivationParams activation;

  MOIETY_INLINE EpilogueColumn column(i32 index, float scale) const {
    const GateRows rows = Pairs::rows_of(index);
    return {rows, scale, bias.values[rows.gate], bias.values[rows.up]};
  }
};

template <Activation kKind>
void finish_row(const Block& block, const float* __restrict gates, const float* __restrict ups,
                Stage& stage) {
  constexpr GemmSpec kSpec{.alpha = DType::fp32,
                           .bias = DType::fp32,
                           .row_bias = DType::fp32,
                           .row_scale = DType::fp32,
                           .activation = kKind};
  const float row_scale = stage.row_scale;
  const GemmParams staged{.row_bias = {stage.row_bias.values, 0, 1},
                          .row_scale = {&row_scale, 0},
                          .activation = stage.activation};
  const float scale = stage.alpha * stage.x_scale;
  for (i32 i = 0, columns = block.columns; i < columns; ++i)
    stage.outputs[i] = finish(kSpec, staged, stage.column(i, scale), 0, gates[i], ups[i]);
}

inline void preactivate_row(const Block& block, const float* __restrict gates, const float* __restrict ups,
                            Stage& stage) {
  constexpr GemmSpec kSpec{.alpha = DType::fp32, .bias = DType::fp32, .row_bias = DType::fp32};
  const GemmParams staged{.row_bias = {stage.row_bias.values, 0, 1}};
  const float scale = stage.alpha * stage.x_scale;
  for (i32 i = 0, columns = block.columns; i < columns; ++i) {
    const GateAndUp z = preactivate(kSpec, staged, stage.column(i, scale), 0, gates[i], ups[i]);
    const GateAndUp kept = for_keeping(block.spec.activation, stage.activation, block.spec.preactivation, z);
    stage.preactivation.set(i, kept.gate, kept.up);
  }
}

template <DType kType, bool kAccumulate>
void store_row(const Block& block, i32 row, const float* __restrict outputs) {
  constexpr GemmSpec kSpec{.output = kType, .accumulate = kAccumulate};
  const Matrix& out = block.params.out;
  const GemmParams staged{.out = {out.address(kType, row, block.first_column), 0, out.column_stride}};
  for (i32 i = 0, columns = block.columns; i < columns; ++i) store_output(kSpec, staged, 0, i, outputs[i]);
}

inline void stage_columns(const Block& block, Stage& stage) {
  for (i32 i = 0; i < block.columns; ++i) {
    const EpilogueColumn column = load_column(block.spec, block.params, block.expert, block.first_column + i);
    stage.weight_rows[i] = column.weight_rows;
    stage.alpha = column.alpha;
    stage.activation =
        block.spec.expert_activation != DType::none ? column.activation : block.params.activation;
    stage.bias.set(i, column.gate_bias, column.up_bias);
    stage.row_bias.set(i, 0, 0);
  }
}

inline void stage_row(const Block& block, i32 row, Stage& stage) {
  const GemmSpec& spec = block.spec;
  stage.x_scale = spec.x_scale != DType::none ? block.params.x_scale.load(spec.x_scale, row) : 1;
  stage.row_scale = spec.row_scale != DType::none ? block.params.row_scale.load(spec.row_scale, row) : 1;
  if (spec.row_bias == DType::none) return;
  with_float_type(spec.row_bias, [&, bias = block.params.row_bias]<DType kType>() {
    for (i32 i = 0; i < block.columns; ++i) {
      const GateRows rows = stage.weight_rows[i];
      stage.row_bias.set(i, bias.load(kType, row, rows.gate), bias.load(kType, row, rows.up));
    }
  });
}

inline void finish_block(const Block& block) {
  const GemmSpec& spec = block.spec;
  if (spec.gradient.present) return finish_gradient(block);
  const bool interleaved = is_gated(spec.activation) && block.spans[1].count == 0;
  Stage stage;
  stage_columns(block, stage);
  for (i32 row = 0; row < block.rows; ++row) {
    stage_row(block, block.first_row + row, stage);
    const float* gates = block.sums(row);
    const float* ups = is_gated(spec.activation) ? gates + block.spans[1].position : gates;
    if (interleaved) {
      for (i32 i = 0, first = block.spans[0].first; i < block.columns; ++i) {
        const GateRows rows = stage.weight_rows[i];
        stage.deinterleaved.set(i, gates[rows.gate - first], gates[rows.up - first]);
      }
      gates = stage.deinterleaved.values;
      ups = gates + Pairs::rows_of(0).up;
    }
    if (spec.preactivation != DType::none) {
      preactivate_row(block, gates, ups, stage);
      StagedColumns{block, is_gated(spec.activation), spec.layout}.store(
          spec.preactivation, block.params.preactivation, block.first_row + row, stage.preactivation.values);
    }
    with_constant<Activation::identity, kLastActivation>(
        spec.activation, [&]<Activation kKind>() { finish_row<kKind>(block, gates, ups, stage); });
    with_float_type(spec.output, [&]<DType kType>() {
      const auto store = spec.accumulate ? store_row<kType, true> : store_row<kType, false>;
      store(block, block.first_row + row, stage.outputs);
    });
  }
}

}  // namespace moiety::cpu::MOIETY_ISA::epilogue
