// A grouped GEMM with operands of its own, and its result in plain double arithmetic.
#pragma once

#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include "kernels/common/steps/gemm.h"

namespace moiety::test {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A matrix with NaN in every gap between its elements, and nothing after the last for a sanitizer to forgive.
class Array {
 public:
  Array(DType type, i64 rows, i64 columns, Storage storage = Storage::row_major)
      : type_(type), rows_(rows), columns_(columns) {
    switch (storage) {
      case Storage::row_major: strides_ = {nullptr, columns + 1, 1}; break;
      case Storage::column_major: strides_ = {nullptr, 1, rows + 1}; break;
      default: strides_ = {nullptr, 2 * columns + 3, -2};
    }
    origin_ = storage == Storage::strided ? 2 * columns : 0;
    const i64 last = origin_ + strides_.index(rows - 1, storage == Storage::strided ? 0 : columns - 1);
    bytes_.assign(greater(last + 1, origin_) * bytes_of(type), 0xff);
  }

  Matrix view() {
    return {bytes_.data() + origin_ * bytes_of(type_), strides_.row_stride, strides_.column_stride};
  }
  double operator()(i64 row, i64 column) const {
    return load_float(type_, bytes_.data(), origin_ + strides_.index(row, column));
  }
  const std::vector<u8>& bytes() const { return bytes_; }

  Array& fill(const std::function<float()>& next) {
    for (i64 row = 0; row < rows_; ++row) {
      for (i64 column = 0; column < columns_; ++column) view().store(type_, row, column, next());
    }
    return *this;
  }

 private:
  DType type_;
  i64 rows_, columns_, origin_;
  Matrix strides_{};
  std::vector<u8> bytes_;
};

// Sums of products of these are exact in FP32, in any order.
inline std::function<float()> small_integers(u32 seed) {
  return [engine = std::minstd_rand(seed)]() mutable { return static_cast<float>(engine() % 7) - 3; };
}

inline std::function<float()> normal(u32 seed) {
  return [engine = std::minstd_rand(seed), draw = std::normal_distribution<float>()]() mutable {
    return draw(engine);
  };
}

struct GemmCase {
  GemmSpec spec;
  std::vector<i64> offsets;
  i32 rows, n, k;
  std::function<float()> values = small_integers(1);

  i32 groups = static_cast<i32>(offsets.size());
  i32 columns = is_gated(spec.activation) ? n / 2 : n;
  Array x = Array(spec.input, rows, k, spec.x_storage).fill(values);
  Array w = Array(spec.input, i64{groups} * n, k, spec.w_storage).fill(values);
  Array out = Array(spec.output, rows, columns, spec.out_storage);

  GemmParams params() {
    return {.x = x.view(),
            .w = {w.view(), n * w.view().row_stride, nullptr},
            .offsets = {offsets.data(), 1, DType::int64},
            .out = out.view(),
            .activation = {1, 0, std::numeric_limits<float>::infinity()},
            .rows = rows,
            .groups = groups,
            .n = n,
            .k = k,
            .columns = columns};
  }

  double dot(i32 x_row, i32 expert, i32 weight_row) const {
    double sum = 0;
    for (i32 i = 0; i < k; ++i) sum += x(x_row, i) * w(i64{expert} * n + weight_row, i);
    return sum;
  }

  // The offsets must be in order, and `row` before the last.
  i32 expert_of(i32 row) const {
    i32 expert = 0;
    while (offsets[expert] <= row) ++expert;
    return expert;
  }
};

}  // namespace moiety::test
