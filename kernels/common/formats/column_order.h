// With act-order each column names its group, but a packed unit has one scale for a run of columns. So
// packing sorts an expert's columns by group, and rows of x meet them in that order. A column's position in
// the sorted matrix is its *place*.
//
// Each group starts at a multiple of kRun places. Where the layout does not promise that the groups fill
// those runs, it has room for the most padding that any groups could need.
#pragma once

#include "kernels/common/base.h"

namespace moiety {

// A row of 16-bit entries for each expert, which packing works out from the groups.
struct ColumnOrder {
  static constexpr i32 kRun = 16;
  static constexpr i32 kVectorPlaces = kVectorBytes / sizeof(u16);
  // A 16-bit row of x, after a vector of zeros, fits in any card's shared memory.
  static constexpr i32 kMostColumns = 32768 - kVectorPlaces;
  static constexpr i32 kMostPlaces = 65536 - kRun;

  // An index plus one, or 0 for none. The caller may write anything, so every reader checks its range.
  using Entry = u16;

  Entry* data;
  i32 columns, places, groups;

  static MOIETY_INLINE constexpr i64 places_for(i32 columns, i32 groups, bool pads) {
    return (ceil_div<i64>(columns, kRun) + (pads ? groups - 1 : 0)) * kRun;
  }
  static MOIETY_INLINE u32 index_in(Entry entry) { return entry - 1U; }
  static MOIETY_INLINE Entry entry_for(i32 index) { return static_cast<Entry>(index + 1); }

  MOIETY_INLINE constexpr bool present() const { return places > 0; }
  // A group with no columns then keeps a run, which holds its scales.
  MOIETY_INLINE constexpr bool pads() const { return places > round_up(columns, kRun); }
  MOIETY_INLINE constexpr i32 entries() const {
    return round_up(places + columns + places / kRun + 2 * groups, kVectorPlaces);
  }

  // The parts of an expert's row. The first starts on a 16-byte boundary, and the last holds plain counts.
  MOIETY_INLINE Entry* column_of_place(i32 expert) const { return data + i64{expert} * entries(); }
  MOIETY_INLINE Entry* place_of_column(i32 expert) const { return column_of_place(expert) + places; }
  MOIETY_INLINE Entry* group_of_run(i32 expert) const { return place_of_column(expert) + columns; }
  MOIETY_INLINE Entry* start_of_group(i32 expert) const { return group_of_run(expert) + places / kRun; }
  MOIETY_INLINE u16* size_of_group(i32 expert) const { return start_of_group(expert) + groups; }

  MOIETY_INLINE i32 place_in(Entry entry) const {
    return static_cast<i32>(lesser<u32>(index_in(entry), places - 1));
  }

  // The two passes that fill a row of zeros: a stable counting sort, with a task for each group. `named` has
  // each column's group.
  MOIETY_INLINE void count(const i32* named, i32 expert, i32 group) const {
    i32 size = 0;
    for (i32 column = 0; column < columns; ++column) size += names(named[column], group) ? 1 : 0;
    size_of_group(expert)[group] = static_cast<u16>(size);
  }

  MOIETY_INLINE void deal(const i32* named, i32 expert, i32 group) const {
    i32 start = 0;
    for (i32 earlier = 0; earlier < group; ++earlier) start += room_for(size_of_group(expert)[earlier]);
    const i32 end = lesser(start + room_for(size_of_group(expert)[group]), places);
    if (start >= end) return;
    start_of_group(expert)[group] = entry_for(start);
    for (i32 run = start / kRun; run < end / kRun; ++run) group_of_run(expert)[run] = entry_for(group);
    for (i32 column = 0, place = start; column < columns && place < end; ++column) {
      if (!names(named[column], group)) continue;
      column_of_place(expert)[place] = entry_for(column);
      place_of_column(expert)[column] = entry_for(place++);
    }
  }

 private:
  // As RowScales reads a group that is out of range.
  MOIETY_INLINE bool names(i32 named, i32 group) const {
    return lesser<u32>(named, groups - 1) == static_cast<u32>(group);
  }
  MOIETY_INLINE i32 room_for(i32 size) const { return round_up(greater(size, pads() ? 1 : 0), kRun); }
};

// The shared memory in which a kernel keeps a 16-bit row, to take its columns in any order.
MOIETY_INLINE constexpr i32 staged_row_bytes(i32 columns) {
  return (1 + ceil_div(columns, ColumnOrder::kVectorPlaces)) * kVectorBytes;
}

}  // namespace moiety
