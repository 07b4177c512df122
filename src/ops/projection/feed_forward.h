// The experts of a layer: down(activation(up(x))), with two projections for each.
#pragma once

#include "src/ops/projection/projection.h"

namespace moiety::ops {

struct FeedForwardNames {
  ProjectionNames up, down;
};

inline constexpr FeedForwardNames kRoutedExperts{
    {"w1",
     "bias1",
     "x_scale",
     {"lora1", {"lora1.a", "lora1.b"}, {"lora1.gate.a", "lora1.gate.b"}, {"lora1.up.a", "lora1.up.b"}},
     "fp8_w1"},
    {"w2", "bias2", "hidden_scale", {"lora2", {"lora2.a", "lora2.b"}}, "fp8_w2"}};
inline constexpr FeedForwardNames kSharedExpert{
    {"shared.w1", "shared.bias1", "shared.x_scale", {"shared.lora1"}, "shared.fp8_w1"},
    {"shared.w2", "shared.bias2", "shared.hidden_scale", {"shared.lora2"}, "shared.fp8_w2"}};

struct FeedForward {
  Projection up, down;
  Activation activation;
  GateLayout layout;
  DType expert_activation;  // `none` if absent

  struct Operands {
    Projection::Operands up, down;
    ActivationParams activation;
    Matrix expert_activation;  // [E,3], as in GemmParams
  };

  i32 count() const { return up.experts; }
  i32 hidden() const { return up.k; }
  i32 intermediate() const { return down.k; }
  bool has_lora() const { return up.lora.present() || down.lora.present(); }

  bool operator==(const FeedForward&) const = default;

  static void properties(const FeedForwardNames& names, auto visit, const auto&... p) {
    visit("the activation", p.activation...);
    visit("the gate layout", p.layout...);
    Projection::properties(names.up, visit, p.up...);
    Projection::properties(names.down, visit, p.down...);
    visit("expert_activation's dtype", p.expert_activation...);
  }
};

}  // namespace moiety::ops
