// What the two passes of training do with 8 adjacent columns of a row: the activation's input as vectors, and
// the gradient in it.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/common/tiles/operand_tile.h"
#include "kernels/device/elements.cuh"

namespace moiety::operand_tile {

// The activation's input, or the gradient in it: 8 gates and their ups, in whichever layout.
template <DType kType>
struct GatesAndUps {
  static constexpr bool kGated =
      is_gated(kSpec.gradient.present ? kSpec.gradient.activation : kSpec.activation);
  static constexpr GateLayout kLayout = kSpec.gradient.present ? kSpec.gradient.layout : kSpec.layout;
  static constexpr bool kAlternate = kGated && kLayout == GateLayout::interleaved;
  static constexpr int kVectors = kGated ? 2 : 1;

  // Where their two vectors start.
  static MOIETY_DEVICE GateRows starts(i32 column, i32 columns) {
    if (!kGated) return {column, column};
    return kAlternate ? GateRows{2 * column, 2 * column + kVectorLength}
                      : gate_rows(kLayout, column, columns);
  }

  static MOIETY_DEVICE GatesAndUps rounded(const GateAndUp (&pairs)[kVectorLength]) {
    float values[2][kVectorLength];
#pragma unroll
    for (int i = 0; i < 2 * kVectorLength; ++i) {
      const int place = place_of(i / 2, i % 2);
      values[place / kVectorLength][place % kVectorLength] = i % 2 == 0 ? pairs[i / 2].gate : pairs[i / 2].up;
    }
    return {{Vector::rounded(values[0]), Vector::rounded(values[1])}};
  }

  MOIETY_DEVICE void load(const Matrix& matrix, i32 row, GateRows at) {
    vectors[0].load(matrix, row, at.gate);
    if constexpr (kGated) vectors[1].load(matrix, row, at.up);
  }

  MOIETY_DEVICE void store(const Matrix& matrix, i32 row, GateRows at) const {
    vectors[0].store(matrix, row, at.gate);
    if constexpr (kGated) vectors[1].store(matrix, row, at.up);
  }

  MOIETY_DEVICE GateAndUp operator[](int i) const {
    const auto at = [&](int place) { return vectors[place / kVectorLength][place % kVectorLength]; };
    return {at(place_of(i, 0)), at(place_of(i, 1))};
  }

  using Vector = Elements<kType, kVectorLength>;
  Vector vectors[2];

 private:
  static MOIETY_DEVICE constexpr int place_of(int i, int up) {
    return kAlternate ? 2 * i + up : up * kVectorLength + i;
  }
};

using Preactivation = GatesAndUps<kSpec.preactivation != DType::none ? kSpec.preactivation : kSpec.output>;

// A Gradient for each of the columns, rounded.
struct GradientVectors {
  GatesAndUps<kSpec.output> input;
  Elements<kSpec.output, kVectorLength> kept_activation;
  float row_sum;

  // A gradient's `terms` are the same for all of an expert's columns.
  template <class Sums>
  static MOIETY_DEVICE GradientVectors of(const GemmParams& p, const EpilogueColumn& terms, float row_scale,
                                          const Sums& sums, const Preactivation& z, bool is_plain = false) {
    GateAndUp inputs[kVectorLength];
    float kept[kVectorLength];
    float row_sum = 0;
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      const Gradient gradient = differentiate(kSpec, p, terms, row_scale, sums[i], z[i], is_plain);
      inputs[i] = gradient.input;
      kept[i] = gradient.kept_activation;
      row_sum += gradient.row_sum;
    }
    return {decltype(input)::rounded(inputs), decltype(kept_activation)::rounded(kept), row_sum};
  }
};

// So many adjacent sums, from shared memory.
template <int kLength>
class LoadedSums {
 public:
  explicit MOIETY_DEVICE LoadedSums(const float* first) {
#pragma unroll
    for (int i = 0; i < kLength; i += 4) vectors_[i / 4].load_shared(first + i);
  }

  MOIETY_DEVICE float operator[](int i) const { return vectors_[i / 4][i % 4]; }

 private:
  Elements<DType::fp32, 4> vectors_[kLength / 4];
};

}  // namespace moiety::operand_tile
