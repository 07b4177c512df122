#pragma once

#include "kernels/common/base.h"

namespace moiety {

// The driver's CUtensorMap: how TMA addresses a tensor. Only the driver and the hardware read it.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// One tensor map serves all experts, through its two outer dimensions. Stacked weights use the first.
// Separate ones use both as the digits of their distance from the lowest: no map is ever built on the device.
constexpr i64 kLowDigitBytes = kVectorBytes;
constexpr i64 kHighDigitBytes = i64{1} << 32;

}  // namespace moiety
