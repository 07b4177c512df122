#pragma once

#include "kernels/common/base.h"

namespace moiety {

// Where 16-byte vector `vector` of a row lies in shared memory. Eight rows put the same vector in eight
// different banks. With rows of 128 bytes this is the widest swizzle of TMA and wgmma.
template <int kPitchBytes = kCacheLineBytes>
MOIETY_INLINE constexpr u32 swizzled(u32 row, u32 vector) {
  return row * kPitchBytes + (vector ^ row % 8) * kVectorBytes;
}

}  // namespace moiety
