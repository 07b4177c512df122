#include "src/ops/inputs/weight_quantizer.h"

namespace moiety::ops {

WeightQuantizer::WeightQuantizer(Steps& steps, const char* name, const Projection& w, DType type,
                                 ForPasses<squares::Scaling> scalings, int max_sms)
    : by_columns_(w.storage == Storage::column_major),
      problem_{{type, false, scalings.forward, scalings.backward}, w.experts, w.n, w.k, max_sms} {
  if (by_columns_) {
    std::swap(problem_.spec.straight, problem_.spec.turned);
    std::swap(problem_.rows, problem_.columns);
  }
  if (w.separate) upload_ = steps.add("upload", steps.backend().upload(w.table_bytes()));
  step_ = steps.add(name, steps.backend().squares(problem_));
}

void WeightQuantizer::run(const Weights& w, const ForPasses<squares::Image>& images, std::byte* room,
                          Stream stream) const {
  step_->run({.x = {by_lines(w.experts.first), w.experts.expert_stride,
                    upload_ != nullptr ? upload(w.table, room, stream) : nullptr},
              .groups = problem_.groups,
              .rows = problem_.rows,
              .columns = problem_.columns,
              .straight = by_columns_ ? images.backward : images.forward,
              .turned = by_columns_ ? images.forward : images.backward},
             stream);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] const Matrix* WeightQuantizer::upload(std::span<const Matrix> table, std::byte* room,
                                                        Stream stream) const {
  HostBlock block(room);
  for (const Matrix& matrix : table) block.append_one(by_lines(matrix));
  block.send(*upload_, stream);
  return reinterpret_cast<const Matrix*>(room);
}

}  // namespace moiety::ops
