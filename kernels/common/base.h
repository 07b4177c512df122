// What host and device code both build on. NVRTC has no standard library, so nothing here includes one.
#pragma once

#ifdef __CUDACC__
#define MOIETY_INLINE __host__ __device__ __forceinline__
#define MOIETY_DEVICE __device__ __forceinline__
#define MOIETY_UNROLL _Pragma("unroll")
#define MOIETY_NO_UNROLL _Pragma("unroll 1")
#else
#define MOIETY_UNROLL
#define MOIETY_NO_UNROLL
#define MOIETY_INLINE inline __attribute__((always_inline))
#endif

namespace moiety {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i32 = int;
using i64 = long;
static_assert(sizeof(i32) == 4 && sizeof(i64) == 8, "Moiety needs an LP64 platform");

constexpr int kMaxExperts = 4096;
constexpr int kMaxTopK = 64;
// Rows and columns are counted in 32 bits, with room to round up to a tile. Addresses use 64 bits.
constexpr i32 kMaxExtent = 0x7fff0000;

constexpr int kWarpSize = 32;
constexpr u32 kAllLanes = ~0U;
// The widest access of one thread, and the alignment that asynchronous copies need.
constexpr int kVectorBytes = 16;
constexpr int kCacheLineBytes = 128;  // of a GPU

template <class T>
MOIETY_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MOIETY_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
MOIETY_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
MOIETY_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace moiety
