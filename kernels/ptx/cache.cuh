// Hints to the L2 cache (SM80).
#pragma once

#include "kernels/common/base.h"

namespace moiety::ptx {

// How soon L2 should give up the lines that an access brings in.
struct CachePolicy {
  u64 bits;

  static MOIETY_DEVICE CachePolicy normal() {
    u64 bits;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
    return {bits};
  }

  static MOIETY_DEVICE CachePolicy evict_first() {
    u64 bits;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    return {bits};
  }
};

// Starts to bring whole 16-byte vectors into L2, which they leave first unless they `stay`. Before SM90 it
// does nothing.
MOIETY_DEVICE void prefetch_bytes(const void* from, u32 bytes, bool stay = false) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
               "l"((stay ? CachePolicy::normal() : CachePolicy::evict_first()).bits)
               : "memory");
#endif
}

MOIETY_DEVICE void prefetch_line(const void* within) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(within));
}

// Forgets a whole cache line that will be written before it is read again, so that it is never written back.
MOIETY_DEVICE void discard_line(const void* line) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

}  // namespace moiety::ptx
