#pragma once

#include "kernels/common/views/operands.h"

namespace moiety {

// `kLength` adjacent elements in registers: either one, or whole aligned vectors.
template <DType kType, int kLength>
class Elements {
 public:
  MOIETY_DEVICE void load(const Matrix& matrix, i64 row, i64 column) {
    if constexpr (kLength == 1) {
      const void* from = matrix.address(kType, row, column);
      words_[0] = kPerWord == 1 ? *static_cast<const u32*>(from) : *static_cast<const u16*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 vector = __ldcs(vectors_at(matrix, row, column) + i / 4);
        words_[i] = vector.x, words_[i + 1] = vector.y, words_[i + 2] = vector.z, words_[i + 3] = vector.w;
      }
    }
  }

  // One vector.
  MOIETY_DEVICE void load_shared(const void* from) {
    const uint4 vector = *static_cast<const uint4*>(from);
    words_[0] = vector.x, words_[1] = vector.y, words_[2] = vector.z, words_[3] = vector.w;
  }

  MOIETY_DEVICE float operator[](int i) const {
    const u32 word = words_[i / kPerWord];
    if constexpr (kType == DType::fp32) return float_of(word);
    if constexpr (kType == DType::bf16) return float_of(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
    return fp16_to_float(static_cast<u16>(word >> i % 2 * 16));
  }

  static MOIETY_DEVICE void store(const Matrix& matrix, i64 row, i64 column, const float (&values)[kLength]) {
    if constexpr (kLength == 1) {
      matrix.store(kType, row, column, values[0]);
    } else {
      uint4* const to = vectors_at(matrix, row, column);
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        to[i / 4] = {word(values, i), word(values, i + 1), word(values, i + 2), word(values, i + 3)};
      }
    }
  }

 private:
  static constexpr int kPerWord = kType == DType::fp32 ? 1 : 2;
  static constexpr int kWords = ceil_div(kLength, kPerWord);

  // Adjacent columns need no stride.
  static MOIETY_DEVICE uint4* vectors_at(const Matrix& matrix, i64 row, i64 column) {
    return reinterpret_cast<uint4*>(matrix.address(kType, row, 0) + column * bytes_of(kType));
  }

  static MOIETY_DEVICE u32 word(const float* values, int i) {
    if constexpr (kType == DType::fp32) return bits_of(values[i]);
    return pack(kType, values[2 * i], values[2 * i + 1]);
  }

  u32 words_[kWords] = {};
};

}  // namespace moiety
