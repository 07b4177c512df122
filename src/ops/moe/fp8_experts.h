// The Fp8Weights of a layer's forward pass. They are written once, before the first chunk of tokens.
#pragma once

#include <array>

#include "src/ops/inputs/fp8_weights.h"
#include "src/ops/moe/problem.h"

namespace moiety::ops {

class Fp8Experts {
 public:
  // Under a cap, weights are quantized in the call only if they fit beside the whole batch, in one chunk.
  Fp8Experts(const Backend& backend, const MoeProblem& given, const MoeOptions& options);

  bool used() const { return std::ranges::any_of(weights_, &Fp8Weights::used); }
  // With them in place of the given ones.
  const MoeProblem& problem() const { return problem_; }
  size_t bytes() const { return bytes_; }

  void add_steps(Steps& steps);
  // Likewise puts them in `operands`. `room` has `bytes()`.
  void run(MoeOperands& operands, std::byte* room, Stream stream) const;

 private:
  static constexpr size_t kProjections = 4;  // up and down, of the routed experts and then of the shared one

  MoeProblem problem_;
  std::array<Fp8Weights, kProjections> weights_;
  std::array<Part<std::byte>, kProjections> rooms_;
  size_t bytes_ = 0;
};

}  // namespace moiety::ops
