// The derivatives of the activations. A clamp passes the gradient up to its bound and on it, as torch's does.
#pragma once

#include "kernels/common/activations/activation.h"
#include "kernels/common/numbers/number.h"

namespace moiety {

// An activation's value, and its derivatives in the gate and in the up.
struct Slopes {
  float value, gate, up;
};

// Of one variable.
struct Curve {
  float value, slope;

  MOIETY_INLINE Slopes alone() const { return {value, slope, 0}; }
  MOIETY_INLINE Slopes times(Curve up) const {
    return {value * up.value, slope * up.value, value * up.slope};
  }
};

// x * sigmoid(alpha * x)
MOIETY_INLINE Curve swish_curve(float x, float alpha = 1) {
  const float s = sigmoid(x, alpha);
  const float value = x * s;
  return {value, s + alpha * value * (1 - s)};
}

MOIETY_INLINE Curve relu_curve(float x) { return {at_least(x, 0), x > 0 ? 1.0F : 0.0F}; }

MOIETY_INLINE Curve gelu_curve(float x) {
  constexpr float kSqrtHalf = 0.7071067811865476F, kPeakDensity = 0.3989422804014327F;
  const float below = 0.5F * erfcf(-kSqrtHalf * x);
  return {x * below, below + x * kPeakDensity * expf(-0.5F * x * x)};
}

MOIETY_INLINE Curve gelu_tanh_curve(float x) {
  constexpr float kSlope = 1.5957691216057308F, kCubic = 0.044715F;  // see gelu_tanh
  const float s = sigmoid(x + kCubic * x * x * x, kSlope);
  return {x * s, s + x * s * (1 - s) * kSlope * (1 + 3 * kCubic * x * x)};
}

// bound * tanh(x / bound)
MOIETY_INLINE Curve softly_bounded(float x, float bound) {
  const float t = tanhf(x * (1 / bound));
  return {bound * t, 1 - t * t};
}

MOIETY_INLINE Curve clamped(float x, float limit, float added = 0) {
  return {clamp_magnitude(x, limit) + added, fabsf(x) > limit ? 0.0F : 1.0F};
}

// The x at which silu is `value`, which is positive. Each round leaves under 0.28 of the error.
MOIETY_INLINE float silu_inverse(float value) {
  float x = value;
  MOIETY_UNROLL
  for (int round = 0; round < 8; ++round) x = value / sigmoid(x);
  return x;
}

// The SwiGLU of most models has no slope, offset or clamp, and then takes a third fewer instructions.
MOIETY_INLINE bool is_plain_swiglu(Activation kind, const ActivationParams& p) {
  return kind == Activation::swiglu && p.alpha == 1 && p.beta == 0 && bits_of(p.limit) == kFloatInfinity;
}

MOIETY_INLINE Slopes plain_swiglu_slopes(float gate, float up) { return swish_curve(gate).times({up, 1}); }

// Like `activate`.
MOIETY_INLINE Slopes slopes_of(Activation kind, const ActivationParams& p, float gate, float up) {
  switch (kind) {
    case Activation::relu: return relu_curve(gate).alone();
    case Activation::relu2: return {at_least(gate, 0) * at_least(gate, 0), 2 * at_least(gate, 0), 0};
    case Activation::gelu: return gelu_curve(gate).alone();
    case Activation::gelu_tanh: return gelu_tanh_curve(gate).alone();
    case Activation::silu: return swish_curve(gate).alone();
    case Activation::swiglu: {
      const Curve swish = swish_curve(at_most(gate, p.limit), p.alpha);
      return Curve{swish.value, gate > p.limit ? 0 : swish.slope}.times(clamped(up, p.limit, p.beta));
    }
    case Activation::swiglu_step: {
      const Curve swish = swish_curve(gate);
      return Curve{at_most(swish.value, p.limit), swish.value > p.limit ? 0 : swish.slope}.times(
          clamped(up, p.limit));
    }
    case Activation::situ: {
      const Curve bounded = softly_bounded(gate, p.alpha);
      const float s = sigmoid(gate);
      return Curve{bounded.value * s, s * (bounded.slope + bounded.value * (1 - s))}.times(
          softly_bounded(up, p.beta));
    }
    case Activation::geglu: return gelu_curve(gate).times({up, 1});
    case Activation::geglu_tanh: return gelu_tanh_curve(gate).times({up, 1});
    case Activation::reglu: return relu_curve(gate).times({up, 1});
    case Activation::identity: break;
  }
  return {gate, 1, 0};
}

}  // namespace moiety
