#include "src/ops/moe/fp8_experts.h"

#include "src/ops/moe/sorted.h"

namespace moiety::ops {
namespace {

// Of a problem, or of its operands.
auto projections_of(auto& layer) {
  return std::array{&layer.experts.up, &layer.experts.down, &layer.shared.up, &layer.shared.down};
}

}  // namespace

Fp8Experts::Fp8Experts(const Backend& backend, const MoeProblem& given, const MoeOptions& options)
    : problem_(given) {
  const auto plain = projections_of(given);
  if (std::ranges::none_of(plain, &Projection::may_quantize)) return;
  const ChunkGemms gemms(given, options, given.tokens, Storage::row_major);
  const auto choose = [&](size_t first, const UpAndDown<GemmProblem>& pair,
                          UpAndDown<std::string_view> tactics) {
    weights_[first] = {backend, *plain[first], Pass::forward, pair.up, given.tokens, tactics.up};
    weights_[first + 1] = {backend,   *plain[first + 1],       Pass::forward,
                           pair.down, pair.down.likely_rows(), tactics.down};
  };
  choose(0, gemms.routed, {options.up_tactic, options.down_tactic});
  // Beside quantized experts, a shared one has been left in 16 bits on purpose.
  if (gemms.shared && given.experts.up.may_quantize) choose(2, *gemms.shared, {});

  const auto take_those_used = [&] {
    WorkspaceLayout layout;
    for (size_t i = 0; i < kProjections; ++i) {
      *projections_of(problem_)[i] = weights_[i].used() ? weights_[i].projection() : *plain[i];
      rooms_[i] = layout.reserve<std::byte>(weights_[i].bytes());
    }
    bytes_ = layout.end();
  };
  take_those_used();
  const size_t cap = options.max_workspace_bytes;
  if (cap == 0 || bytes_ == 0) return;
  if (bytes_ + SortedPipeline::bytes_at_once(backend, problem_, options) <= cap) return;
  for (Fp8Weights& weights : weights_) {
    if (weights.bytes() > 0) weights = {};
  }
  take_those_used();
}

void Fp8Experts::add_steps(Steps& steps) {
  constexpr std::array kNames = {"quantize w1", "quantize w2", "quantize shared.w1", "quantize shared.w2"};
  for (size_t i = 0; i < kProjections; ++i) weights_[i].add_step(steps, kNames[i]);
}

void Fp8Experts::run(MoeOperands& operands, std::byte* room, Stream stream) const {
  for (size_t i = 0; i < kProjections; ++i) {
    Projection::Operands& w = *projections_of(operands)[i];
    if (weights_[i].used()) w.weights = weights_[i].run(w, rooms_[i].in(room), stream);
  }
}

}  // namespace moiety::ops
