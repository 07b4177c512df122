// From a block's sums to the outputs of a gradient; see GradientSpec. Staged and vectorised as the usual
// epilogue is.
#pragma once

#include "src/cpu/staged_columns.h"

namespace moiety::cpu::MOIETY_ISA::epilogue {

struct alignas(kCacheLine) GradientStage {
  Pairs z, gradient;
  float kept_activation[kMaxBlockWidth], row_terms[kMaxBlockWidth];
};

template <Activation kKind>
void differentiate_row(const EpilogueColumn column, const float row_scale, const float* __restrict sums,
                       i32 columns, GradientStage& stage) {
  constexpr GemmSpec kSpec{.alpha = DType::fp32,
                           .gradient = {.present = true, .activation = kKind, .beta = DType::fp32}};
  const GemmParams staged{.activation = column.activation};
  for (i32 i = 0; i < columns; ++i) {
    const GateRows at = Pairs::rows_of(i);
    const Gradient gradient =
        differentiate(kSpec, staged, column, row_scale, sums[i],
                      {stage.z.values[at.gate], is_gated(kKind) ? stage.z.values[at.up] : 0});
    stage.gradient.set(i, gradient.input.gate, gradient.input.up);
    stage.kept_activation[i] = gradient.kept_activation;
    stage.row_terms[i] = gradient.row_sum;
  }
}

// Blocks start on a part, so a part's sum does not depend on how they are cut.
inline void store_row_sums(const Block& block, i32 row, float* terms) {
  for (i32 i = block.columns; i < round_up(block.columns, kRowSumColumns); ++i) terms[i] = 0;
  for (i32 first = 0; first < block.columns; first += kRowSumColumns) {
    float* const part = terms + first;
#pragma GCC unroll 6
    for (i32 half = kRowSumColumns / 2; half > 0; half /= 2) {
      for (i32 i = 0; i < half; ++i) part[i] += part[half + i];
    }
    block.params.row_sums.store(DType::fp32, row, (block.first_column + first) / kRowSumColumns, part[0]);
  }
}

inline void finish_gradient(const Block& block) {
  const GemmSpec& spec = block.spec;
  const GemmParams& p = block.params;
  EpilogueColumn column = load_column(spec, p, block.expert, block.first_column);
  column.activation = parameters_of(spec, p, column);
  if (spec.gradient.beta == DType::none) column.beta = 1;
  const StagedColumns pairs{block, is_gated(spec.gradient.activation), spec.gradient.layout};
  GradientStage stage;
  for (i32 i = 0; i < block.rows; ++i) {
    const i32 row = block.first_row + i;
    pairs.load(spec.preactivation, p.preactivation, row, stage.z.values);
    with_constant<Activation::identity, kLastActivation>(spec.gradient.activation, [&]<Activation kKind>() {
      differentiate_row<kKind>(column, row_scale_of(spec, p, row), block.sums(i), block.columns, stage);
    });
    pairs.store(spec.output, p.out, row, stage.gradient.values);
    if (spec.gradient.keeps_activation)
      StagedColumns{block}.store(spec.output, p.kept_activation, row, stage.kept_activation);
    if (spec.gradient.sums_rows) store_row_sums(block, row, stage.row_terms);
  }
}

}  // namespace moiety::cpu::MOIETY_ISA::epilogue
