// A batch of tokens, their slots, and the experts that the slots name.
#pragma once

#include "src/ops/core/chunks.h"
#include "src/ops/projection/feed_forward.h"

namespace moiety::ops {

struct MoeProblem {
  Device device;
  i32 tokens, top_k;
  FeedForward experts;
  DType x_codes;  // `none` unless x is quantized. Then `input` is only the activations' dtype
  DType input, output, weights;
  Storage x_storage, out_storage;
  bool weight_on_input;  // a slot's weight scales its x, and not its output
  DType addend;          // `none` if absent
  bool saves;            // the preactivation, in the dtype `input`
  Storage preactivation_storage;

  DType x_type() const { return x_codes != DType::none ? x_codes : input; }
  i32 hidden() const { return experts.hidden(); }
  bool writes_nothing() const { return hidden() == 0 && !saves; }
  bool operator==(const MoeProblem&) const = default;

  static void properties(auto visit, const auto&... p) {
    visit("the device", p.device...);
    visit("the number of tokens", UpTo{p.tokens}...);
    visit("the number of ids' columns", p.top_k...);
    visit("the number of x's columns", p.hidden()...);
    visit("x's dtype", p.x_type()...);
    FeedForward::properties(kRoutedExperts, visit, p.experts...);
    visit("out's dtype", p.output...);
    visit("weights' dtype", p.weights...);
    visit("x", p.x_storage...);
    visit("out", p.out_storage...);
    visit("weight_on_input", p.weight_on_input...);
    visit("the addend's dtype", p.addend...);
    visit("whether the preactivation is saved", p.saves...);
    visit("preactivation", p.preactivation_storage...);
  }
};

struct MoeOptions {
  size_t max_workspace_bytes;  // 0 for no cap
  std::string up_tactic, down_tactic;
  int max_sms = 0;
  bool batch_invariant = false;

  bool operator==(const MoeOptions&) const = default;
};

struct MoeOperands {
  i32 tokens;
  Matrix x;
  FeedForward::Operands experts;
  IndexMatrix ids;  // this, `weights` and the map are as in Slots
  Matrix weights, out;
  IndexVector expert_map;
  i64 map_size, first_expert;
  Matrix addend;  // [T,H], added to each sum. Storage::row_major if H is a multiple of 8
  Matrix preactivation;

  // Those of `count` tokens from `first` on. A call that saves is never cut.
  MoeOperands part(const MoeProblem& p, i32 first, i32 count) const {
    MoeOperands cut = *this;
    InputScales& x_scales = cut.experts.up.input_scales;
    cut.tokens = count;
    cut.x = rows_from(first, x, p.x_type());
    x_scales.values = rows_from(first, x_scales.values, x_scales.type);
    cut.ids = rows_from(first, ids, ids.type);
    cut.weights = rows_from(first, weights, p.weights);
    cut.out = rows_from(first, out, p.output);
    cut.addend = rows_from(first, addend, p.addend);
    return cut;
  }

  Slots slots(const MoeProblem& p) const {
    return {.ids = ids,
            .weights = weights,
            .weights_type = p.weights,
            .expert_map = expert_map,
            .map_size = map_size,
            .first_expert = first_expert,
            .tokens = tokens,
            .top_k = p.top_k,
            .experts = p.experts.count()};
  }
};

}  // namespace moiety::ops
