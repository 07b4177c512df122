// A 16-bit row in shared memory, whose columns threads take in a ColumnOrder. A vector of zeros comes first,
// so that an entry indexes the row as it is, and an entry of 0 needs no test.
#pragma once

#include "kernels/common/formats/column_order.h"
#include "kernels/device/shared.cuh"

namespace moiety {

struct StagedRow {
  u32 start;  // the offset of its staged_row_bytes
  u32 columns;

  MOIETY_DEVICE u32 vectors() const { return ceil_div<u32>(columns, ColumnOrder::kVectorPlaces); }
  MOIETY_DEVICE u32 offset_of(u32 vector) const { return start + (1 + vector) * kVectorBytes; }
  MOIETY_DEVICE uint4& vector(u32 index) const {
    return *reinterpret_cast<uint4*>(shared_memory + offset_of(index));
  }
  MOIETY_DEVICE void write_zeros() const { *reinterpret_cast<uint4*>(shared_memory + start) = {}; }

  // What a vector of entries names.
  MOIETY_DEVICE uint4 at(uint4 entries) const {
    const auto* const values = reinterpret_cast<const u16*>(shared_memory + offset_of(0)) - 1;
    const auto pair = [&](u32 both) -> u32 {
      return values[lesser(both & 0xffff, columns)] | u32{values[lesser(both >> 16, columns)]} << 16;
    };
    return {pair(entries.x), pair(entries.y), pair(entries.z), pair(entries.w)};
  }
};

}  // namespace moiety
