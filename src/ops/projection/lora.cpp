#include "src/ops/projection/lora.h"

#include <algorithm>

#include "kernels/lora/plan.h"

namespace moiety::ops {

LoraSpec Lora::spec(Side side) const {
  const bool splits = split && side == Side::b;
  return {
      shrunk, {factors[0][side].type, factors[1][side].type}, splits, splits ? layout : GateLayout{}, by_row};
}

LoraProblem Lora::shrinking(Side side, const LoraInput& x) const {
  const LoraSpec product = spec(side);
  const auto by_vectors = [&](bool aligned) {
    return aligned && widths[side] % lora::kRunLength == 0 ? Storage::row_major : Storage::strided;
  };
  const bool factors_are_aligned = std::ranges::all_of(factors, [&](const Sides<Factor>& part) {
    return part[side].type == DType::none || part[side].storage == Storage::row_major;
  });
  return {.product = LoraProduct::shrink,
          .spec = {.input = shrunk,
                   .x_storage = by_vectors(x.storage == Storage::row_major &&
                                           product.layout != GateLayout::interleaved),
                   .w_storage = by_vectors(factors_are_aligned),
                   .lora = product},
          .rows = x.rows,
          .groups = experts,
          .adapters = count,
          .width = widths[side],
          .shrunk_columns = columns(),
          .max_sms = x.max_sms};
}

LoraProblem Lora::differentiating(Side side, const LoraInput& x, const ForFactors<DType>& gradients) const {
  LoraProblem problem = shrinking(side, x);
  problem.product = LoraProduct::gradient;
  problem.spec.w_storage = Storage::strided;
  for (int part = 0; part < kLoraParts; ++part) problem.spec.lora.factors[part] = gradients[part][side];
  return problem;
}

std::vector<i64> Lora::shape(int part, Side side) const {
  const i64 matrices = factors[part][side].shared ? 1 : experts;
  std::vector<i64> extents = side == Side::a ? std::vector<i64>{count, matrices, ranks[part], widths.a}
                                             : std::vector<i64>{count, matrices, widths.b, ranks[part]};
  if (!stacked) extents.erase(extents.begin());
  return extents;
}

LoraParams LoraRun::params(Side side, const Lora::Operands& operands) const {
  return {.factors = {operands[0][side], operands[1][side]},
          .width = lora.widths[side],
          .shrunk = {room, lora.columns(), 1},
          .adapter_count = lora.count,
          .adapters = adapters,
          .token_of_row = token_of_row};
}

LoraParams LoraRun::shrink(const LoraStep* step, Side side, const Matrix& x, const i32* gather,
                           bool only_x_pending) const {
  if (step == nullptr) return {};
  step->run({params(side, factors), x, gather, offsets, rows, lora.experts, only_x_pending}, stream);
  return params(side == Side::a ? Side::b : Side::a, factors);
}

void LoraRun::differentiate(const LoraStep* step, Side side, const Lora::Operands& gradients, const Matrix& x,
                            const i32* gather) const {
  if (step != nullptr) step->run({params(side, gradients), x, gather, offsets, rows, lora.experts}, stream);
}

}  // namespace moiety::ops
