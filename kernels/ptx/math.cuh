// Single-instruction arithmetic.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety::ptx {

// Within 2 ulp; subnormal results become 0.
MOIETY_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 ulp; subnormal results become 0.
MOIETY_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fminf and fmaxf, these return NaN if either operand is. From SM80 on.
MOIETY_DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

MOIETY_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// a * b + c on two 16-bit floats at once, rounded once. Subnormals count. BF16 is from SM80 on.
template <DType kType>
MOIETY_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kType == DType::bf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// Likewise the greater of each two, or the one that is not NaN. From SM80 on.
template <DType kType>
MOIETY_DEVICE u32 max_pair(u32 a, u32 b) {
  u32 result;
  if constexpr (kType == DType::bf16) {
    asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// (word & mask) ^ flips. Given two constants, the compiler would make two instructions of it.
MOIETY_DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flips) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flips));
  return result;
}

// The bits of `where_set` or of `elsewhere`, as `mask` says. The compiler would fold a later mask into this,
// and so work it out again for each use.
MOIETY_DEVICE u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(where_set), "r"(mask), "r"(elsewhere));
  return result;
}

// One half of a word, in both. As an operand of `fma_pair` it takes no instruction.
MOIETY_DEVICE u32 repeat_half(u32 word, bool upper) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(upper ? high : low));
  return word;
}

// The magnitudes of the differences of four unsigned bytes.
MOIETY_DEVICE u32 byte_distances(u32 a, u32 b) {
  u32 result;
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0));
  return result;
}

// `sum` plus the products of four unsigned bytes.
MOIETY_DEVICE u32 add_byte_products(u32 a, u32 b, u32 sum) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// a * b + c. Were c a multiple of b, the compiler would add first, which takes two instructions.
MOIETY_DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Each nibble of `choices` names a byte of `word`; with 8 added, it takes that byte's sign eight times.
MOIETY_DEVICE u32 permute_bytes(u32 word, u32 choices) {
  u32 result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(choices));
  return result;
}

// Likewise among eight bytes, of which `low` has the first four.
MOIETY_DEVICE u32 permute_bytes(u32 low, u32 high, u32 choices) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(choices));
  return result;
}

}  // namespace moiety::ptx
