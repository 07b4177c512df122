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

// Adds 1, and returns the old count, for which only its first use waits. ptxas would merge the lanes' plain
// additions, and wait at once to share out the result. It cannot if the count wraps at an odd bound.
MOIETY_DEVICE u32 count_up(u32* counter) { return atomicInc(counter, ~1U); }

MOIETY_DEVICE u32 load_and_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

}  // namespace moiety::ptx
