// The exponential behind the host's sigmoid. Unlike a call of std::exp, it leaves its loop vectorisable.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety {

// 1 + e^x, within two units in the last place. NaN stays NaN.
MOIETY_INLINE float one_plus_exp(float x) {
  constexpr float kLowest = -20;  // e^x vanishes beside 1
  constexpr float kHighest = 89;  // e^x overflows
  x = lesser(greater(x, kLowest), kHighest);

  // x = n ln 2 + r. Floats near kRounder are integers, so `rounded` holds n in its low bits.
  constexpr float kLog2E = 1.4426950408889634F;
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // short enough for its product with n to be exact
  constexpr float kLn2Low = static_cast<float>(0.6931471805599453 - kLn2High);
  const float rounded = x * kLog2E + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;

  // Taylor's series, in pairs of terms that do not wait for each other.
  const float r2 = r * r;
  const float high = (1.0F / 24 + r * (1.0F / 120)) + r2 * (1.0F / 720 + r * (1.0F / 5040));
  const float exp_r = 1 + (r + r2 * ((0.5F + r * (1.0F / 6)) + r2 * high));

  // n reaches 128, and 2^128 is no float.
  const float half_scale = float_of((bits_of(rounded) << 23U) + bits_of(0.5F));
  return 1 + (exp_r + exp_r) * half_scale;
}

}  // namespace moiety
