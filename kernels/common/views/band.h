// A band is 128 rows of one group, or its last few. Scales that run along the rows never leave their band, so
// none is shared by two groups. The bands of all groups are numbered in order.
#pragma once

#include "kernels/common/views/groups.h"

namespace moiety {

constexpr i32 kBandRows = 128;

// Enough for any offsets. The rows past the last offset count as one more group.
MOIETY_INLINE constexpr i32 most_bands(i32 rows, i32 groups) {
  return rows == 0 ? 0 : ceil_div(rows, kBandRows) + groups;
}

struct Band {
  i32 group;
  i32 first, count;  // the numbers of its group's bands
  i32 number;
  i32 first_row, rows;

  // One that no group has.
  static MOIETY_INLINE Band spare(i32 number) { return {kMaxExperts, number, 1, number, 0, 0}; }

  // Band `number`, of a group that has the rows [begin, end) and whose first band is `first`.
  static MOIETY_INLINE Band of(i32 group, i32 begin, i32 end, i32 first, i32 number) {
    const i32 first_row = begin + (number - first) * kBandRows;
    return {group,  first,     ceil_div(end - begin, kBandRows),
            number, first_row, lesser(end - first_row, kBandRows)};
  }
};

}  // namespace moiety
