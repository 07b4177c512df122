// Vectors of one instruction set, and decoding into them.
//
// The kernels are compiled once for each set: a source file names its own in MOIETY_ISA and MOIETY_LANES,
// then includes them. They live in a namespace of that name and call only always-inline functions from
// outside it (so none of the standard library's), which leaves the linker no wide copy to hand to baseline
// code.
#pragma once

#include <utility>

#include "kernels/common/numbers/number.h"

#if MOIETY_LANES > 4 && defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace moiety::cpu::MOIETY_ISA {

constexpr int kLanes = MOIETY_LANES;
// The elements decoded at a time, into two vectors.
constexpr int kChunk = 2 * kLanes;

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Words = u32 __attribute__((vector_size(kLanes * sizeof(u32))));

template <class T>
MOIETY_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MOIETY_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Keeps GCC from loading a value again for each of its uses, or moving it by way of the stack.
MOIETY_INLINE Floats in_register(Floats value) {
#if MOIETY_LANES == 8 || (MOIETY_LANES == 16 && defined(__AVX512F__))
  asm("" : "+v"(value));
#endif
  return value;
}

// Keeps the compiler from holding on to loaded values, which would push sums out of the registers.
MOIETY_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

MOIETY_INLINE Floats broadcast(float value) { return value - Floats{}; }

MOIETY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if MOIETY_LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif MOIETY_LANES == 8
  return _mm256_fmadd_ps(a, b, sum);
#elif MOIETY_LANES == 4 && defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

MOIETY_INLINE Floats load_fp16(const char* from) {
#if MOIETY_LANES == 16 && defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif MOIETY_LANES == 8
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif MOIETY_LANES == 4 && defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  float values[kLanes];
  for (i64 lane = 0; lane < kLanes; ++lane) values[lane] = fp16_to_float(load<u16>(from + 2 * lane));
  return load<Floats>(values);
#endif
}

// Lane i of the result is lane kSource(i) of `a` followed by `b`.
template <auto kSource, int... kLane>
MOIETY_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Words{kSource(kLane)...});
#endif
}

template <int kHalf, int kRun, int kGroup>
constexpr u32 zip_source(int lane) {
  const int run = lane % kGroup / kRun;
  return run % 2 * kLanes + lane / kGroup * kGroup + kHalf * kGroup / 2 + run / 2 * kRun + lane % kRun;
}

// Takes runs of kRun lanes from `a` and `b` in turn, out of the lower or upper half of each kGroup lanes.
template <int kHalf, int kRun = 1, int kGroup = kLanes>
MOIETY_INLINE Floats zip(Floats a, Floats b) {
  return shuffle<zip_source<kHalf, kRun, kGroup>>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// One half of a chunk. BF16 splits into its even and its odd elements, which takes one instruction for each.
template <DType kType>
MOIETY_INLINE Floats load_half(const char* chunk, i64 half) {
  if constexpr (kType == DType::bf16) {
    const auto pairs = load<Words>(chunk);
    return __builtin_bit_cast(Floats, half == 0 ? pairs << 16 : pairs & 0xffff0000U);
  } else if constexpr (kType == DType::fp16) {
    return load_fp16(chunk + half * kLanes * bytes_of(kType));
  } else {
    return load<Floats>(chunk + half * kLanes * bytes_of(kType));
  }
}

// Undoes that split in `count` values, rounded up to whole chunks.
template <DType kType>
MOIETY_INLINE void restore_order(float* values, i32 count) {
  if constexpr (kType == DType::bf16) {
    for (i32 i = 0; i < count; i += kChunk) {
      const auto even = load<Floats>(values + i);
      const auto odd = load<Floats>(values + i + kLanes);
      store(values + i, zip<0>(even, odd));
      store(values + i + kLanes, zip<1>(even, odd));
    }
  }
}

// Copies `count` elements that lie `stride` apart into one chunk, and fills it up with zeros.
template <DType kType>
MOIETY_INLINE void gather_chunk(const char* from, i64 stride, i32 count, char* chunk) {
  constexpr i64 kBytes = bytes_of(kType);
  __builtin_memset(chunk, 0, kChunk * kBytes);
  for (i32 i = 0; i < count; ++i) __builtin_memcpy(chunk + i * kBytes, from + i * stride * kBytes, kBytes);
}

// Chunk `chunk` of `count` 16-bit elements that lie `stride` apart, as they are, with zeros past their end.
MOIETY_INLINE Floats load_raw_chunk(const char* from, i64 stride, i32 count, i32 chunk) {
  constexpr i64 kBytes = bytes_of(DType::bf16);
  const i32 done = chunk * kChunk;
  if (stride == 1 && done + kChunk <= count) return load<Floats>(from + done * kBytes);
  char gathered[sizeof(Floats)];
  gather_chunk<DType::bf16>(from + done * stride * kBytes, stride, lesser(kChunk, count - done), gathered);
  return load<Floats>(gathered);
}

// Decodes `count` elements that lie `stride` apart, into chunks that lie `chunk_stride` apart.
template <DType kType>
void decode(const char* from, i64 stride, i32 count, float* to, i64 chunk_stride) {
  constexpr i64 kBytes = bytes_of(kType);
  const auto decode_chunk = [&](const char* chunk) {
    const Floats halves[] = {load_half<kType>(chunk, 0), load_half<kType>(chunk, 1)};
    store(to, halves[0]);
    store(to + kLanes, halves[1]);
    to += chunk_stride;
  };
  i32 done = 0;
  for (; stride == 1 && done + kChunk <= count; done += kChunk) decode_chunk(from + done * kBytes);
  for (; done < count; done += kChunk) {
    char chunk[kChunk * kBytes];
    gather_chunk<kType>(from + done * stride * kBytes, stride, lesser(kChunk, count - done), chunk);
    decode_chunk(chunk);
  }
}

}  // namespace moiety::cpu::MOIETY_ISA
