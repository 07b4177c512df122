#pragma once

#include "kernels/common/views/operands.h"

namespace moiety {

// `kLength` adjacent elements in registers: either one, or whole aligned vectors.
template <DType kType, int kLength>
class Elements {
 public:
  static constexpr int kVectors = kLength * bytes_of(kType) / kVectorBytes;

  static MOIETY_DEVICE Elements rounded(const float (&values)[kLength]) {
    Elements elements;
#pragma unroll
    for (int i = 0; i < kWords; ++i) elements.words_[i] = word(values, i);
    return elements;
  }

  MOIETY_DEVICE void load(const Matrix& matrix, i64 row, i64 column) {
    if constexpr (kLength == 1) {
      const void* from = matrix.address(kType, row, column);
      words_[0] = kPerWord == 1 ? *static_cast<const u32*>(from) : *static_cast<const u16*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) set(i, __ldcs(vectors_at(matrix, row, column) + i));
    }
  }

  // One vector.
  MOIETY_DEVICE void load_shared(const void* from) { set(0, *static_cast<const uint4*>(from)); }

  MOIETY_DEVICE void set(int index, uint4 vector) {
    u32* const words = words_ + 4 * index;
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
  }

  MOIETY_DEVICE uint4 vector(int index) const {
    const u32* const words = words_ + 4 * index;
    return {words[0], words[1], words[2], words[3]};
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
      rounded(values).store(matrix, row, column);
    }
  }

  MOIETY_DEVICE void store(const Matrix& matrix, i64 row, i64 column) const {
    uint4* const to = vectors_at(matrix, row, column);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) to[i] = vector(i);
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
