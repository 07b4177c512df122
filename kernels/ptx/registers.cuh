// Registers move between warpgroups through a pool that holds only what has been given up (SM90).
#pragma once

#include "kernels/common/base.h"

namespace moiety::ptx {

// What each of `growers` can have, when all start with `even` and one more keeps only `kept`. They come in
// eights.
MOIETY_INLINE constexpr int grown_registers(int even, int kept, int growers) {
  return (even + (even - kept) / growers) / 8 * 8;
}

template <int kRegisters>
MOIETY_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MOIETY_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace moiety::ptx
