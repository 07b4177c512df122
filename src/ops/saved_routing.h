// The sort's result, as a layer keeps it for its backward pass: one array of 32-bit words.
#pragma once

#include "src/ops/backend.h"
#include "src/ops/problem.h"

namespace moiety::ops {

// The parts are those of SortParams, in this order.
struct SavedRouting {
  i32* offsets;
  i32* row_of_slot;
  i32* token_of_row;
  float* weight_of_row;

  static constexpr i64 words(i32 experts, i32 slots) { return experts + i64{3} * slots; }

  static SavedRouting in(i32* array, i32 experts, i32 slots) {
    i32* const by_slot = array + experts;
    return {array, by_slot, by_slot + slots, reinterpret_cast<float*>(by_slot + i64{2} * slots)};
  }

  IndexVector offsets_view() const { return {offsets, 1, DType::int32}; }

  // Refuses indices that a gather could not follow, where offsets would be checked.
  void check(const Backend& backend, Device device, const Slots& slots, Stream stream) const;
};

}  // namespace moiety::ops
