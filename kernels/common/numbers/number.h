// Element types, and their conversion to and from float. Narrowing rounds to nearest, ties to even.
#pragma once

#include "kernels/common/base.h"

#ifdef __CUDACC__
#include "kernels/common/numbers/convert.cuh"
#endif

namespace moiety {

// `none` marks an operand that is absent. narrow.h reads the types of one byte; "x2" is two values in one.
enum class DType : u8 {
  none,
  bf16,
  fp16,
  fp32,
  int32,
  int64,
  int16,
  e4m3,
  e5m2,
  e2m1x2,
  int8,
  uint8,
  int4x2,
  uint4x2,
  e8m0,
};

MOIETY_INLINE constexpr int bytes_of(DType type) {
  switch (type) {
    case DType::none: return 0;
    case DType::bf16:
    case DType::fp16:
    case DType::int16: return 2;
    case DType::fp32:
    case DType::int32: return 4;
    case DType::int64: return 8;
    default: return 1;
  }
}

MOIETY_INLINE u32 bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(u32, value);
#endif
}

MOIETY_INLINE float float_of(u32 bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

constexpr u32 kFloatSign = 0x80000000U;
constexpr u32 kFloatInfinity = 0x7f800000U;

MOIETY_INLINE float bf16_to_float(u16 bits) { return float_of(u32{bits} << 16); }

MOIETY_INLINE u16 float_to_bf16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return static_cast<u16>(ptx::pack_bf16(value, 0));
#else
  const u32 bits = bits_of(value);
  const u32 rounded = bits + 0x7fffU + (bits >> 16 & 1);
  return (bits & ~kFloatSign) > kFloatInfinity ? 0x7fff : static_cast<u16>(rounded >> 16);
#endif
}

MOIETY_INLINE float fp16_to_float(u16 bits) {
#ifdef __CUDA_ARCH__
  return ptx::widen_fp16(bits);
#else
  const u32 magnitude = bits & 0x7fffU;
  const u32 subnormal = bits_of(static_cast<float>(static_cast<i32>(magnitude)) * 0x1p-24F);
  const u32 rebiased = (magnitude << 13) + (magnitude >= 0x7c00U ? 224U << 23 : 112U << 23);
  return float_of((bits & 0x8000U) << 16 | (magnitude < 0x400U ? subnormal : rebiased));
#endif
}

MOIETY_INLINE u16 float_to_fp16(float value) {
#ifdef __CUDA_ARCH__
  return ptx::narrow_fp16(value);
#else
  const u32 magnitude = bits_of(value) & ~kFloatSign;
  // Floats near 0.5 are 2^-24 apart, as FP16's subnormals are, so this addition does their rounding.
  const u32 subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  const u32 normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1)) >> 13;
  const u32 number = magnitude < bits_of(0x1p-14F) ? subnormal : lesser(normal, 0x7c00U);
  return magnitude > kFloatInfinity ? 0x7fff : static_cast<u16>((bits_of(value) >> 16 & 0x8000U) | number);
#endif
}

// Two values as one word of a 16-bit type.
MOIETY_INLINE u32 pack(DType type, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return type == DType::bf16 ? ptx::pack_bf16(low, high) : ptx::pack_fp16(low, high);
#else
  return type == DType::bf16 ? float_to_bf16(low) | u32{float_to_bf16(high)} << 16
                             : float_to_fp16(low) | u32{float_to_fp16(high)} << 16;
#endif
}

// Kernels pass a constant `type`, which leaves one case of each switch.
MOIETY_INLINE float load_float(DType type, const void* data, i64 index) {
  switch (type) {
    case DType::bf16: return bf16_to_float(static_cast<const u16*>(data)[index]);
    case DType::fp16: return fp16_to_float(static_cast<const u16*>(data)[index]);
    default: return static_cast<const float*>(data)[index];
  }
}

MOIETY_INLINE void store_float(DType type, void* data, i64 index, float value) {
  switch (type) {
    case DType::bf16: static_cast<u16*>(data)[index] = float_to_bf16(value); break;
    case DType::fp16: static_cast<u16*>(data)[index] = float_to_fp16(value); break;
    default: static_cast<float*>(data)[index] = value;
  }
}

MOIETY_INLINE i64 load_integer(DType type, const void* data, i64 index) {
  return type == DType::int64 ? static_cast<const i64*>(data)[index] : static_cast<const i32*>(data)[index];
}

}  // namespace moiety
