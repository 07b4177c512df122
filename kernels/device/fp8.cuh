// Quantizing activations to e4m3 (SM89). The epilogue and the kernel of its own give the same bits.
#pragma once

#include "kernels/common/formats/scales.h"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/math.cuh"

namespace moiety::fp8 {

// A lane has one vector of codes.
using Values = float[kVectorBytes];
constexpr int kBlockLanes = kFp8Block / kVectorBytes;

// It ignores NaN, which its own code keeps.
MOIETY_DEVICE float peak_of(const Values& values, float peak = 0) {
#pragma unroll
  for (const float value : values) peak = fmaxf(peak, fabsf(value));
  return peak;
}

// Over each run of `kLanes` lanes. Zero and tiny values get a scale whose reciprocal is finite.
template <int kLanes>
MOIETY_DEVICE float scale_for(float peak) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
  return fmaxf(peak * (1 / largest_of(DType::e4m3)), kSmallestNormal);
}

MOIETY_DEVICE uint4 quantize(const Values& values, float scale) {
  const float factor = ptx::reciprocal(scale);
  const auto pair = [&](int i) -> u32 { return ptx::pack_e4m3(values[i] * factor, values[i + 1] * factor); };
  const auto word = [&](int i) { return pair(4 * i) | pair(4 * i + 2) << 16; };
  return {word(0), word(1), word(2), word(3)};
}

// See packed::zipped_column.
MOIETY_DEVICE uint4 zipped(uint4 codes) {
  return {ptx::permute_bytes(codes.x, codes.z, 0x5140), ptx::permute_bytes(codes.x, codes.z, 0x7362),
          ptx::permute_bytes(codes.y, codes.w, 0x5140), ptx::permute_bytes(codes.y, codes.w, 0x7362)};
}

}  // namespace moiety::fp8
