// Turns a run-time value into a template argument, so that the loops under it are compiled for that value.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety::cpu {

// Calls `body.template operator()<value>()`. The value must be in [kFirst, kLast].
template <auto kFirst, auto kLast, class Body>
MOIETY_INLINE void with_constant(decltype(kFirst) value, const Body& body) {
  if constexpr (kFirst != kLast) {
    constexpr auto kNext = static_cast<decltype(kFirst)>(static_cast<int>(kFirst) + 1);
    if (value != kFirst) return with_constant<kNext, kLast>(value, body);
  }
  body.template operator()<kFirst>();
}

template <class Body>
MOIETY_INLINE void with_float_type(DType type, const Body& body) {
  with_constant<DType::bf16, DType::fp32>(type, body);
}

}  // namespace moiety::cpu
