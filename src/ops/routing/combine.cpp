#include "src/ops/routing/combine.h"

namespace moiety::ops {

Combine::Combine(const Backend& backend, const Problem& problem, Options options)
    : Plan(kName, backend), problem_(problem) {
  const bool vectorized = combines_vectors(problem.y_storage, problem.out_storage, problem.columns);
  const CombineSpec spec{problem.input, problem.weights, problem.output, vectorized};
  combine_ = add("combine", backend.combine({spec, problem.tokens, problem.columns, options.max_sms}));
  load({{problem.output, {problem.tokens, problem.columns}}}, 0);
}

void Combine::run(const Operands& operands, const moiety_launch& launch) const {
  combine_->run(operands, launch.stream);
}

}  // namespace moiety::ops
