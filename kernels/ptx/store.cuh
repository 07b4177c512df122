// Stores to global memory under a predicate, which the compiler cannot turn into a branch.
#pragma once

#include "kernels/common/base.h"

namespace moiety::ptx {

MOIETY_DEVICE void store_if(bool wanted, void* to, uint4 value) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::
          "r"(u32{wanted}),
      "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

MOIETY_DEVICE void store_if(bool wanted, void* to, float value) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted st.global.f32 [%1], %2;}" ::"r"(u32{wanted}),
      "l"(to), "f"(value)
      : "memory");
}

}  // namespace moiety::ptx
