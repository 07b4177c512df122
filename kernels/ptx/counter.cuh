// Counters in global memory through which one block tells another what it has written.
#pragma once

#include "kernels/common/base.h"

namespace moiety::ptx {

// Whoever acquires the new count also sees all that this thread has written or seen. There is no branch.
MOIETY_DEVICE void add_and_release_if(bool wanted, u32* counter, u32 amount) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.u32 wanted, %0, 0; @wanted red.release.gpu.global.add.u32 [%1], %2;}" ::
          "r"(u32{wanted}),
      "l"(counter), "r"(amount)
      : "memory");
}

MOIETY_DEVICE u32 load_and_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

}  // namespace moiety::ptx
