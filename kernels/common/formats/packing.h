// Between plain and packed weights, one row of one unit at a time. No bit of a code or a scale changes.
#pragma once

#include "kernels/common/formats/scales.h"

namespace moiety::packed {

// A row of a unit, and the same weights in the plain arrays. It may reach past the matrix, or lie outside it.
struct UnitRow {
  Unit unit;
  char* start;  // of the unit
  i32 expert, row, first_column;
  i32 columns;  // that are in the matrix

  template <bool kUnpacks>
  MOIETY_INLINE void move(const Grid& codes, const WeightScales& scales) const {
    u8* const plain =
        static_cast<u8*>(codes.data) + codes.start_of(expert, row) + first_column / codes.block_columns;
    if (unit.codes == DType::e2m1x2) {
      move_codes<kUnpacks, DType::e2m1x2>(plain);
    } else if (is_paired(unit.codes)) {
      move_codes<kUnpacks, DType::uint4x2>(plain);
    } else {
      move_codes<kUnpacks, DType::uint8>(plain);
    }
    move_scales<kUnpacks>(scales.scales, unit.form.scales, unit.scales());
    move_scales<kUnpacks>(scales.zeros, unit.form.zeros, unit.zeros());
  }

 private:
  template <bool kUnpacks, DType kCodes>
  MOIETY_INLINE void move_codes(u8* plain) const {
    constexpr Unit kUnit{kCodes};
    constexpr int kPairs = kUnit.word_pairs();
    const int bytes = ceil_div(columns * kUnit.bits(), 8);
    for (int index = 0; index < kDepth / 2 / kPairs; ++index) {
      const int lane = index % kRowLanes;
      u32& word =
          *reinterpret_cast<u32*>(start + Unit::word_at(row % kRows * kRowLanes + lane, index / kRowLanes));
      u32 bits = kUnpacks ? word : 0;
      MOIETY_UNROLL
      for (int i = 0; i < 4; ++i) {  // the plain bytes that it holds
        const int pair = i * kPairs / 4;
        const int byte =
            ((index / kRowLanes * kPairs + pair) * kRowLanes + lane) * 4 / kPairs + i % (4 / kPairs);
        if (byte >= bytes) continue;
        if constexpr (kUnpacks) {
          const u32 both = kUnit.pair_in(bits, pair);
          plain[byte] = is_paired(kCodes) ? kUnit.code_in(both, 0) | kUnit.code_in(both, 1) << 4
                                          : kUnit.code_in(both, i % 2);
        } else {
          const u32 value = plain[byte];
          bits |= kUnit.as_pair(is_paired(kCodes) ? (value & 15) | value >> 4 << kUnit.second_at()
                                                  : value << i % 2 * kUnit.second_at(),
                                pair);
        }
      }
      if constexpr (!kUnpacks) word = bits;
    }
  }

  // A scale that covers more than a group is repeated, and its first copy is the one that comes back.
  template <bool kUnpacks>
  MOIETY_INLINE void move_scales(const Grid& grid, DType type, int offset) const {
    const int bytes = bytes_of(type);
    for (int group = 0; bytes > 0 && group < unit.groups(); ++group) {
      const i32 column = first_column + group * unit.form.group;
      const bool inside = column - first_column < columns;
      char* const own = start + offset + (group * kRows + row % kRows) * bytes;
      char* const plain =
          static_cast<char*>(grid.data) + (grid.start_of(expert, row) + column / grid.block_columns) * bytes;
      for (int i = 0; i < bytes; ++i) {
        if constexpr (!kUnpacks) {
          own[i] = inside ? plain[i] : char{};
        } else if (inside && row % grid.block_rows == 0 && column % grid.block_columns == 0) {
          plain[i] = own[i];
        }
      }
    }
  }
};

}  // namespace moiety::packed
