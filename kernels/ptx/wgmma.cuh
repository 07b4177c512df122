// Warpgroup matrix multiplication (SM90a). All four warps of a warpgroup make each call together.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety::ptx {

// An operand in swizzled shared memory: rows of `row_bytes` (128 or 64), in groups of eight.
struct MatrixDescriptor {
  u32 low, high;

  // `leading_bytes` is the step to the next `row_bytes` of M, for an M-major operand wider than one row.
  static MOIETY_DEVICE MatrixDescriptor of(u32 address, u32 row_bytes, u32 leading_bytes = 16) {
    constexpr u32 kAddressMask = 0x3ffff;  // above it, a shared address names the block within its cluster
    const u32 swizzle_mode = row_bytes == 128 ? 1 : 2;
    return {(address & kAddressMask) / 16 | leading_bytes / 16 << 16,
            8 * row_bytes / 16 | swizzle_mode << 30};
  }

  MOIETY_DEVICE MatrixDescriptor operator+(u32 bytes) const { return {low + bytes / 16, high}; }
  MOIETY_DEVICE u64 bits() const { return u64{high} << 32 | low; }
};

// Orders earlier register accesses before the wgmmas that follow.
MOIETY_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

MOIETY_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when all but the latest `kPending` commits are done.
template <int kPending>
MOIETY_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler believes that a wgmma's sums are ready when it is issued. This keeps their use after the wait.
MOIETY_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Likewise, this keeps the making of a register operand before the fence.
MOIETY_DEVICE void pin(u32& operand) { asm volatile("" : "+r"(operand)::"memory"); }

// __shfl_sync works on integers. The compiler would then keep the sums as integers, and the moves that
// convert them for each wgmma would force waits into the main loop.
MOIETY_DEVICE float shuffle_sum(float sum, int lane) {
  float result;
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(result) : "f"(sum), "r"(lane));
  return result;
}

// sums[64, kN] = a[64, 64] * b[kN, 64]^T, added to the old sums if `add`. With r = 16 * warp + lane / 4 and
// c = 8j + 2 * (lane % 4), a thread's sums[4j..4j + 3] are (r, c), (r, c + 1), (r + 8, c) and (r + 8, c + 1).
// b is K-major. From one k to the next is `kABytesPerK` in a: 2 if it is K-major too, else it is M-major.
//
// FP8 operands are twice as deep, and K-major.
//
// That is four instructions. They share one statement because compile time grows with the number of operands.
//
// With `a` in registers it is one instruction, a quarter as deep. Each warp has a ptx::Fragment of its own 16
// rows, in the type of b, or in e4m3 if b is FP8.
template <int kN>
struct Wgmma;

// Inline assembly cannot take an array, so every width spells out its registers. SUMS_n lists those of width
// n after the first, and the last arguments of MOIETY_WGMMA number the operands that follow them.
// clang-format off
#define MOIETY_SUMS_16(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7)
#define MOIETY_SUMS_32(F) MOIETY_SUMS_16(F) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)
#define MOIETY_SUMS_48(F) MOIETY_SUMS_32(F) F(16) F(17) F(18) F(19) F(20) F(21) F(22) F(23)
#define MOIETY_SUMS_64(F) MOIETY_SUMS_48(F) F(24) F(25) F(26) F(27) F(28) F(29) F(30) F(31)
#define MOIETY_SUMS_80(F) MOIETY_SUMS_64(F) F(32) F(33) F(34) F(35) F(36) F(37) F(38) F(39)
#define MOIETY_SUMS_96(F) MOIETY_SUMS_80(F) F(40) F(41) F(42) F(43) F(44) F(45) F(46) F(47)
#define MOIETY_SUMS_112(F) MOIETY_SUMS_96(F) F(48) F(49) F(50) F(51) F(52) F(53) F(54) F(55)
#define MOIETY_SUMS_128(F) MOIETY_SUMS_112(F) F(56) F(57) F(58) F(59) F(60) F(61) F(62) F(63)
#define MOIETY_SUMS_144(F) MOIETY_SUMS_128(F) F(64) F(65) F(66) F(67) F(68) F(69) F(70) F(71)
#define MOIETY_SUMS_160(F) MOIETY_SUMS_144(F) F(72) F(73) F(74) F(75) F(76) F(77) F(78) F(79)
#define MOIETY_SUMS_176(F) MOIETY_SUMS_160(F) F(80) F(81) F(82) F(83) F(84) F(85) F(86) F(87)
#define MOIETY_SUMS_192(F) MOIETY_SUMS_176(F) F(88) F(89) F(90) F(91) F(92) F(93) F(94) F(95)
#define MOIETY_SUMS_208(F) MOIETY_SUMS_192(F) F(96) F(97) F(98) F(99) F(100) F(101) F(102) F(103)
#define MOIETY_SUMS_224(F) MOIETY_SUMS_208(F) F(104) F(105) F(106) F(107) F(108) F(109) F(110) F(111)
#define MOIETY_SUMS_240(F) MOIETY_SUMS_224(F) F(112) F(113) F(114) F(115) F(116) F(117) F(118) F(119)
#define MOIETY_SUMS_256(F) MOIETY_SUMS_240(F) F(120) F(121) F(122) F(123) F(124) F(125) F(126) F(127)

#define MOIETY_SUM_NAME(i) ", %" #i
#define MOIETY_SUM_OPERAND(i) , "+f"(sums[i])

#define MOIETY_INSTRUCTION(N, SHAPE) \
  "wgmma.mma_async.sync.aligned.m64n" #N SHAPE " {%0" MOIETY_SUMS_##N(MOIETY_SUM_NAME) "}, "

#define MOIETY_STEP(N, SHAPE, MAJOR, A_STEP)                                                               \
  MOIETY_INSTRUCTION(N, SHAPE) "a, b, add, 1, 1" MAJOR ";"                                                 \
  "add.u64 a, a, %" #A_STEP "; add.u64 b, b, 2; mov.pred add, 1;"

#define MOIETY_FROM_SHARED(N, SHAPE, MAJOR, A, B, ADD, A_STEP)                                             \
  asm volatile("{.reg .b64 a, b; .reg .pred add;"                                                          \
               "mov.b64 a, %" #A "; mov.b64 b, %" #B "; setp.ne.u32 add, %" #ADD ", 0;"                    \
               MOIETY_STEP(N, SHAPE, MAJOR, A_STEP) MOIETY_STEP(N, SHAPE, MAJOR, A_STEP)                   \
               MOIETY_STEP(N, SHAPE, MAJOR, A_STEP) MOIETY_STEP(N, SHAPE, MAJOR, A_STEP) "}"               \
               : "+f"(sums[0]) MOIETY_SUMS_##N(MOIETY_SUM_OPERAND)                                         \
               : "l"(a.bits()), "l"(b.bits()), "r"(u32{add}), "n"(kABytesPerK), "n"(int{kABytesPerK != 2}))

#define MOIETY_FROM_REGISTERS(N, SHAPE, MAJOR, A0, A1, A2, A3, B, ADD)                                     \
  asm volatile("{.reg .pred add; setp.ne.u32 add, %" #ADD ", 0;" MOIETY_INSTRUCTION(N, SHAPE)              \
               "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1" MAJOR ";}"                   \
               : "+f"(sums[0]) MOIETY_SUMS_##N(MOIETY_SUM_OPERAND)                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(u32{add}))

#define MOIETY_FP8(N, A, B, ...)                                                                           \
  if constexpr (kA == DType::A && kB == DType::B) MOIETY_FROM_SHARED(N, "k32.f32." #A "." #B, "", __VA_ARGS__)

#define MOIETY_WGMMA(N, I0, I1, I2, I3, I4, I5)                                                            \
  template <>                                                                                              \
  struct Wgmma<N> {                                                                                        \
    template <DType kA, DType kB, int kABytesPerK>                                                         \
    static MOIETY_DEVICE void run(float* sums, MatrixDescriptor a, MatrixDescriptor b, bool add) {         \
      if constexpr (kA == DType::bf16)                                                                     \
        MOIETY_FROM_SHARED(N, "k16.f32.bf16.bf16", ", %" #I4 ", 0", I0, I1, I2, I3);                       \
      if constexpr (kA == DType::fp16)                                                                     \
        MOIETY_FROM_SHARED(N, "k16.f32.f16.f16", ", %" #I4 ", 0", I0, I1, I2, I3);                         \
      MOIETY_FP8(N, e4m3, e4m3, I0, I1, I2, I3);                                                           \
      MOIETY_FP8(N, e4m3, e5m2, I0, I1, I2, I3);                                                           \
      MOIETY_FP8(N, e5m2, e4m3, I0, I1, I2, I3);                                                           \
      MOIETY_FP8(N, e5m2, e5m2, I0, I1, I2, I3);                                                           \
    }                                                                                                      \
    template <DType kB>                                                                                    \
    static MOIETY_DEVICE void run(float* sums, const u32 (&a)[4], MatrixDescriptor b, bool add) {          \
      if constexpr (kB == DType::bf16)                                                                     \
        MOIETY_FROM_REGISTERS(N, "k16.f32.bf16.bf16", ", 0", I0, I1, I2, I3, I4, I5);                      \
      if constexpr (kB == DType::fp16)                                                                     \
        MOIETY_FROM_REGISTERS(N, "k16.f32.f16.f16", ", 0", I0, I1, I2, I3, I4, I5);                        \
      if constexpr (kB == DType::e4m3)                                                                     \
        MOIETY_FROM_REGISTERS(N, "k32.f32.e4m3.e4m3", "", I0, I1, I2, I3, I4, I5);                         \
      if constexpr (kB == DType::e5m2)                                                                     \
        MOIETY_FROM_REGISTERS(N, "k32.f32.e4m3.e5m2", "", I0, I1, I2, I3, I4, I5);                         \
    }                                                                                                      \
  };

MOIETY_WGMMA(16, 8, 9, 10, 11, 12, 13)
MOIETY_WGMMA(32, 16, 17, 18, 19, 20, 21)
MOIETY_WGMMA(48, 24, 25, 26, 27, 28, 29)
MOIETY_WGMMA(64, 32, 33, 34, 35, 36, 37)
MOIETY_WGMMA(80, 40, 41, 42, 43, 44, 45)
MOIETY_WGMMA(96, 48, 49, 50, 51, 52, 53)
MOIETY_WGMMA(112, 56, 57, 58, 59, 60, 61)
MOIETY_WGMMA(128, 64, 65, 66, 67, 68, 69)
MOIETY_WGMMA(144, 72, 73, 74, 75, 76, 77)
MOIETY_WGMMA(160, 80, 81, 82, 83, 84, 85)
MOIETY_WGMMA(176, 88, 89, 90, 91, 92, 93)
MOIETY_WGMMA(192, 96, 97, 98, 99, 100, 101)

#define MOIETY_ACROSS(N, TYPE, A, B, ADD)                                                                  \
  asm volatile("{.reg .pred add; setp.ne.u32 add, %" #ADD ", 0;"                                           \
               MOIETY_INSTRUCTION(N, "k16.f32." TYPE "." TYPE) "%" #A ", %" #B ", add, 1, 1, 1, 1;}"       \
               : "+f"(sums[0]) MOIETY_SUMS_##N(MOIETY_SUM_OPERAND)                                         \
               : "l"(a.bits()), "l"(b.bits()), "r"(u32{add}))
// clang-format on

// One instruction, whose operands both lie across its depth: sums[64, kN] = a[16, 64]^T * b[16, kN].
template <DType kType, int kN>
MOIETY_DEVICE void wgmma_across(float* sums, MatrixDescriptor a, MatrixDescriptor b, bool add) {
  static_assert(kN == 128 || kN == 256);
  if constexpr (kType == DType::bf16 && kN == 128) MOIETY_ACROSS(128, "bf16", 64, 65, 66);
  if constexpr (kType == DType::bf16 && kN == 256) MOIETY_ACROSS(256, "bf16", 128, 129, 130);
  if constexpr (kType == DType::fp16 && kN == 128) MOIETY_ACROSS(128, "f16", 64, 65, 66);
  if constexpr (kType == DType::fp16 && kN == 256) MOIETY_ACROSS(256, "f16", 128, 129, 130);
}

}  // namespace moiety::ptx
