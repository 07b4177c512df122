// Numbers of 8 and 4 bits. Narrowing rounds to nearest, ties to even, and saturates.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety {

constexpr u32 kFloatNan = 0x7fc00000U;
constexpr float kSmallestNormal = 0x1p-126F;

MOIETY_INLINE constexpr bool is_paired(DType type) {
  return type == DType::e2m1x2 || type == DType::int4x2 || type == DType::uint4x2;
}
MOIETY_INLINE constexpr bool is_fp8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }
MOIETY_INLINE constexpr bool is_narrow(DType type) { return bytes_of(type) == 1; }

// Of a signed type.
MOIETY_INLINE constexpr float largest_of(DType type) {
  switch (type) {
    case DType::e4m3: return 448;
    case DType::e5m2: return 57344;
    case DType::e2m1x2: return 6;
    case DType::int4x2: return 7;
    default: return 127;
  }
}

// The finite part of a small float format. Neither direction branches or computes with a subnormal float.
template <u32 kExponentBits, u32 kFractionBits>
struct SmallFloat {
  static constexpr u32 kSignShift = kExponentBits + kFractionBits;
  static constexpr u32 kShift = 23 - kFractionBits;
  static constexpr u32 kRebias = (128 - (1U << (kExponentBits - 1))) << 23;
  static constexpr u32 kLeastNormal = kRebias + (1U << 23);           // as a float's bits
  static constexpr u32 kStep = kLeastNormal - (kFractionBits << 23);  // between subnormals, likewise

  static MOIETY_INLINE float widen(u32 code) {
    const u32 magnitude = code % (1U << kSignShift);
    const u32 subnormal = bits_of(static_cast<float>(static_cast<i32>(magnitude)) * float_of(kStep));
    const u32 normal = (magnitude << kShift) + kRebias;
    return float_of(code >> kSignShift << 31 | (magnitude < 1U << kFractionBits ? subnormal : normal));
  }

  static MOIETY_INLINE u32 narrow(float value, float largest) {
    constexpr u32 kRounder = kStep + (23U << 23);  // floats near it are one step apart
    const u32 magnitude = lesser(bits_of(value) & ~kFloatSign, bits_of(largest));
    const u32 subnormal = bits_of(float_of(magnitude) + float_of(kRounder)) - kRounder;
    const u32 normal = (magnitude - kRebias + (1U << kShift) / 2 - 1 + (magnitude >> kShift & 1)) >> kShift;
    return bits_of(value) >> 31 << kSignShift | (magnitude < kLeastNormal ? subnormal : normal);
  }
};

constexpr u32 kFp8Nan = 0x7f;  // in both formats
constexpr u32 kE8m0Nan = 0xff;

// Whether any of some FP8 codes is NaN or infinite, in two instructions for each word of four. Adding to such
// a code, and to no other, flips its sign; and only such a code carries into its neighbour.
class NonFiniteCodes {
 public:
  MOIETY_INLINE void add(DType type, u32 word) {
    flipped_ |= (word + (type == DType::e4m3 ? 0x01010101U : 0x04040404U)) ^ word;
  }
  MOIETY_INLINE bool any() const { return (flipped_ & 0x80808080U) != 0; }

 private:
  u32 flipped_ = 0;
};

// `code` is one byte, or one nibble of a paired type.
MOIETY_INLINE float decode(DType type, u32 code) {
  switch (type) {
    case DType::e4m3:
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
      return fp16_to_float(static_cast<u16>(ptx::e4m3_to_fp16(static_cast<u16>(code))));
#else
      return float_of(bits_of(SmallFloat<4, 3>::widen(code)) | ((code & kFp8Nan) == kFp8Nan ? kFloatNan : 0));
#endif
    case DType::e5m2: return fp16_to_float(static_cast<u16>(code << 8));
    case DType::e2m1x2: return SmallFloat<2, 1>::widen(code);
    case DType::e8m0: return float_of(code << 23 | (code == 0 || code == kE8m0Nan ? 1U << 22 : 0));
    case DType::int8: return static_cast<float>(static_cast<i32>(code ^ 128) - 128);
    case DType::int4x2: return static_cast<float>(static_cast<i32>(code ^ 8) - 8);
    default: return static_cast<float>(static_cast<i32>(code));
  }
}

// For magnitudes below 2^22.
MOIETY_INLINE i32 nearest_integer(float value) {
  constexpr float kRounder = 0x1.8p23F;
  return static_cast<i32>(bits_of(value + kRounder) - bits_of(kRounder));
}

// To a signed type. Only the FP8 types keep NaN.
MOIETY_INLINE u32 encode(DType type, float value) {
  const float largest = largest_of(type);
  const bool is_nan = (bits_of(value) & ~kFloatSign) > kFloatInfinity;
  switch (type) {
    case DType::e4m3: return is_nan ? kFp8Nan : SmallFloat<4, 3>::narrow(value, largest);
    case DType::e5m2: return is_nan ? kFp8Nan : SmallFloat<5, 2>::narrow(value, largest);
    case DType::e2m1x2: return SmallFloat<2, 1>::narrow(value, largest);
    default: {
      const i32 integer = nearest_integer(greater(lesser(value, largest), -largest - 1));
      return static_cast<u32>(integer) % (is_paired(type) ? 16 : 256);
    }
  }
}

// The e8m0 scale of a block whose largest magnitude has the bits `peak`. It is rounded up, so nothing is
// clipped; NaN and infinity give NaN.
MOIETY_INLINE u32 microscale_for(DType codes, u32 peak) {
  if (peak >= kFloatInfinity) return kE8m0Nan;
  return (bits_of(float_of(peak) / largest_of(codes)) + (1U << 23) - 1) >> 23;
}

// Of an e8m0 scale.
MOIETY_INLINE float reciprocal_of(u32 code) {
  return float_of(code == kE8m0Nan ? kFloatNan : (254 - code) << 23);
}

// An element of any float type, or of int16.
MOIETY_INLINE float load_scale(DType type, const void* data, i64 index) {
  switch (type) {
    case DType::e4m3: return decode(DType::e4m3, static_cast<const u8*>(data)[index]);
    case DType::e8m0: return decode(DType::e8m0, static_cast<const u8*>(data)[index]);
    case DType::int16: return static_cast<const short*>(data)[index];
    default: return load_float(type, data, index);
  }
}

// Of a float type, once it has been loaded.
MOIETY_INLINE float scale_of_bits(DType type, u32 bits) {
  switch (type) {
    case DType::fp32: return float_of(bits);
    case DType::bf16: return bf16_to_float(static_cast<u16>(bits));
    case DType::fp16: return fp16_to_float(static_cast<u16>(bits));
    case DType::e8m0: return decode(DType::e8m0, bits);
    default: return decode(DType::e4m3, bits);
  }
}

}  // namespace moiety
