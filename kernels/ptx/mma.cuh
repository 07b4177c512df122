// Warp-level matrix multiplication (SM75; BF16 from SM80). All lanes of a warp make each call together.
#pragma once

#include "kernels/common/numbers/number.h"

namespace moiety::ptx {

// Four 8x8 matrices of 16-bit values. Lane l holds elements 2(l % 4) and 2(l % 4) + 1 of row l / 4 of each.
struct Fragment {
  u32 matrices[4];
};

// Lane l gives the address of row l % 8 of matrix l / 8; or of that column, if `kTransposed`.
template <bool kTransposed>
MOIETY_DEVICE Fragment load_fragment(u32 from) {
  Fragment fragment;
  u32(&m)[4] = fragment.matrices;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(from)
                 : "memory");
  }
  return fragment;
}

// One such matrix.
MOIETY_DEVICE u32 transpose(u32 matrix) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// sums[16, 8] += a[16, 16] * b[8, 16]^T. a's matrices are its upper and lower half at k = 0, then both at k =
// 8; b's are at k = 0 and 8. With r = lane / 4 and c = 2 * (lane % 4), a lane's sums are (r, c), (r, c + 1),
// (r + 8, c) and (r + 8, c + 1).
template <DType kType>
MOIETY_DEVICE void mma(float (&sums)[4], const Fragment& a, const u32* b) {
#define MOIETY_SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
  const u32* m = a.matrices;
#if __CUDA_ARCH__ >= 800
#define MOIETY_MMA(TYPE)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : MOIETY_SUMS                                                          \
      : "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == DType::bf16) {
    MOIETY_MMA("bf16");
  } else {
    MOIETY_MMA("f16");
  }
#undef MOIETY_MMA
#else
  static_assert(kType == DType::fp16);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : MOIETY_SUMS
        : "r"(m[2 * half]), "r"(m[2 * half + 1]), "r"(b[half]));
  }
#endif
}

// The same with FP8 and twice the depth, from SM89 on. Two codes take the place of each 16-bit value.
template <DType kA, DType kB>
MOIETY_DEVICE void mma_fp8(float (&sums)[4], const Fragment& a, const u32* b) {
  const u32* m = a.matrices;
#define MOIETY_MMA(A, B)                                                     \
  if constexpr (kA == DType::A && kB == DType::B)                            \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." #A "." #B                     \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : MOIETY_SUMS                                                          \
      : "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]), "r"(b[0]), "r"(b[1]))
  MOIETY_MMA(e4m3, e4m3);
  MOIETY_MMA(e4m3, e5m2);
  MOIETY_MMA(e5m2, e4m3);
  MOIETY_MMA(e5m2, e5m2);
#undef MOIETY_MMA
#undef MOIETY_SUMS
}

}  // namespace moiety::ptx
