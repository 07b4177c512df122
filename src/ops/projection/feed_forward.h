// The experts of a layer: down(activation(up(x))), with two projections for each.
#pragma once

#include "src/ops/projection/projection.h"

namespace moiety::ops {

struct FeedForwardNames {
  ProjectionNames up, down;
};

inline constexpr FeedForwardNames kRoutedExperts{{"w1", "bias1", "x_scale"}, {"w2", "bias2", "hidden_scale"}};
inline constexpr FeedForwardNames kSharedExpert{{"shared.w1", "shared.bias1", "shared.x_scale"},
                                                {"shared.w2", "shared.bias2", "shared.hidden_scale"}};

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
