// The general epilogue of the tensor-core families, once the sums lie by rows in shared memory. A thread
// finishes 8 adjacent columns of one row after another, and moves them as vectors where it can.
#pragma once

#include "kernels/device/words.cuh"
#include "kernels/gemm/gates_and_ups.cuh"
#include "kernels/ptx/cache.cuh"

namespace moiety::operand_tile {

// A column's up lies `kUpDistance` sums after its gate, unless they alternate. With registers to spare it
// `kHoldsTerms` of its columns; otherwise each row reads them again.
template <int kUpDistance, bool kHoldsTerms>
class VectorStore {
 public:
  static constexpr int kGateStride = gates_alternate(kSpec) ? 2 : 1;

  // What a gradient reads of a row.
  struct Row {
    Preactivation z;
    float scale = 1;
  };

  MOIETY_DEVICE VectorStore(const GemmParams& p, i32 group, i32 column)
      : p_(p), group_(group), column_(column) {
#pragma unroll
    for (int i = 0; i < (kHoldsTerms ? kVectorLength : 0); ++i)
      held_[i] = load_column(kSpec, p, group, lesser(column + i, p.columns - 1));
  }

  // Asking early hides the wait.
  MOIETY_DEVICE void fetch(Row& fetched, i32 row) const {
    if (!kSpec.gradient.present || !is_whole()) return;
    fetched.z.load(p_.preactivation, row, starts());
    fetched.scale = row_scale_of(kSpec, p_, row);
  }

  // Earlier still, this brings it into L2.
  MOIETY_DEVICE void prefetch(i32 row) const {
    if (!kSpec.gradient.present || !is_whole()) return;
    ptx::prefetch_line(p_.preactivation.address(kSpec.preactivation, row, starts().gate));
    if (Preactivation::kGated)
      ptx::prefetch_line(p_.preactivation.address(kSpec.preactivation, row, starts().up));
  }

  // `sums` starts at the first gate. Returns a gradient's part of the row's sum.
  MOIETY_DEVICE float store(i32 row, const float* sums, const Row& fetched) const {
    if (is_whole()) {
      if constexpr (kSpec.gradient.present) return store_gradients(row, sums, fetched);
      store_outputs(row, Sums(sums));
      return 0;
    }
    float row_sum = 0;
#pragma unroll 1
    for (i32 column = column_; column < lesser(column_ + kVectorLength, p_.columns);
         ++column, sums += kGateStride)
      row_sum +=
          store_all(kSpec, p_, load_column(kSpec, p_, group_, column), row, column, sums[0], sums[kUp]);
    return row_sum;
  }

  // What `store` would write in its `i`th column, for an epilogue that goes on from there.
  MOIETY_DEVICE float rounded_output(i32 row, const float* sums, int i) const {
    const auto [gate, up] = Sums(sums)[i];
    const float value = finish(kSpec, p_, terms(i), row, gate, up);
    const u16 rounded = pack(kSpec.output, value, 0);
    return kSpec.output == DType::bf16 ? bf16_to_float(rounded) : fp16_to_float(rounded);
  }

 private:
  static constexpr int kUp = gates_alternate(kSpec) ? 1 : is_gated(kSpec.activation) ? kUpDistance : 0;
  using Output = Elements<kSpec.output, kVectorLength>;

  MOIETY_DEVICE bool is_whole() const {
    const bool splits =
        kSpec.preactivation != DType::none && Preactivation::kGated && p_.columns % kVectorLength != 0;
    return kSpec.out_storage == Storage::row_major && column_ + kVectorLength <= p_.columns && !splits;
  }
  MOIETY_DEVICE GateRows starts() const { return Preactivation::starts(column_, p_.columns); }
  MOIETY_DEVICE EpilogueColumn terms(int i) const {
    return kHoldsTerms ? held_[i % kHeld] : load_column(kSpec, p_, group_, column_ + i);
  }

  // A thread's sums of one row.
  class Sums {
   public:
    explicit MOIETY_DEVICE Sums(const float* first) : gates_(first), ups_(first + (kUp > 1 ? kUp : 0)) {}

    MOIETY_DEVICE GateAndUp operator[](int i) const {
      return {gates_[i * kGateStride], kUp > 1 ? ups_[i] : gates_[i * kGateStride + kUp]};
    }

   private:
    LoadedSums<kGateStride * kVectorLength> gates_;
    LoadedSums<kVectorLength> ups_;
  };

  MOIETY_DEVICE void store_outputs(i32 row, const Sums& sums) const {
    [[maybe_unused]] Output old;
    if constexpr (kSpec.accumulate) old.load(p_.out, row, column_);
    GateAndUp z[kVectorLength];
    float values[kVectorLength];
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      EpilogueColumn column = terms(i);
      // Otherwise the address of each column's row bias would be held from row to row.
      if (kSpec.row_bias != DType::none && !kHoldsTerms)
        column.weight_rows = computed_here(column.weight_rows);
      z[i] = preactivate(kSpec, p_, column, row, sums[i].gate, sums[i].up);
      values[i] = finish(kSpec, p_, column, row, z[i]);
      if constexpr (kSpec.accumulate) values[i] += old[i];
    }
    Output::store(p_.out, row, column_, values);
    if constexpr (kSpec.preactivation != DType::none) keep(row, z);
  }

  MOIETY_DEVICE void keep(i32 row, GateAndUp (&z)[kVectorLength]) const {
    const ActivationParams parameters = parameters_of(kSpec, p_, terms(0));
    if (has_clamp(parameters)) {
#pragma unroll
      for (GateAndUp& pair : z) pair = for_keeping(kSpec.activation, parameters, kSpec.preactivation, pair);
    }
    Preactivation::rounded(z).store(p_.preactivation, row, starts());
  }

  MOIETY_DEVICE float store_gradients(i32 row, const float* sums, const Row& fetched) const {
    const auto gradients =
        GradientVectors::of(p_, terms(0), fetched.scale, LoadedSums<kVectorLength>(sums), fetched.z);
    gradients.input.store(p_.out, row, starts());
    if constexpr (kSpec.gradient.keeps_activation)
      gradients.kept_activation.store(p_.kept_activation, row, column_);
    return gradients.row_sum;
  }

  static constexpr int kHeld = kHoldsTerms ? kVectorLength : 1;

  const GemmParams& p_;
  i32 group_, column_;
  EpilogueColumn held_[kHeld] = {};
};

}  // namespace moiety::operand_tile
