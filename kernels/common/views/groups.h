// Which rows belong to which group. Only this file knows that the bounds come from cumulative offsets.
#pragma once

#include "kernels/common/views/operands.h"

namespace moiety {

// Where the bounds come from, as a step's parameters carry it: one entry for each group, which is its end.
using GroupSource = IndexVector;

struct GroupRows {
  i32 begin, end;

  MOIETY_INLINE i32 size() const { return end - begin; }
};

// A GPU cannot check the entries without a wait, so none is trusted: each end is clamped into
// [previous end, rows]. Whatever they hold, the groups are in order, disjoint, and within the rows.
//
// One thread walks the groups with `after`. A warp takes 32 at a time with device/groups.cuh, from the three
// steps of which `after` is made.
struct Groups {
  GroupSource source;
  i32 count, rows;
  bool continues = false;  // from the groups of another launch, whose entries lie just before these

  // What the first group comes after.
  MOIETY_INLINE i32 start() const { return continues ? reach(-1, source[-1], 0) : 0; }

  MOIETY_INLINE GroupRows after(i32 previous_end, i32 group) const {
    return after(previous_end, group, source[group]);
  }
  MOIETY_INLINE GroupRows after(i32 previous_end, i32 group, i64 entry) const {
    return between(group, previous_end, reach(group, entry, previous_end));
  }

  // Where the last group ends.
  MOIETY_INLINE i32 end() const {
    i32 end = start();
    for (i32 group = 0; group < count; ++group) end = after(end, group).end;
    return end;
  }

  // The first step is the only one that reads memory. Groups past the last are empty.
  MOIETY_INLINE i64 entry(i32 group) const { return group < count ? source[group] : 0; }
  // The same, but the rows that are left over form one more group.
  MOIETY_INLINE i64 entry_or_rest(i32 group) const { return group < count ? source[group] : rows; }

  // The second: a group ends at the greatest reach of itself and the groups before it. `least` is the end of
  // any of those.
  MOIETY_INLINE i32 reach(i32 /*group*/, i64 entry, i32 least) const {
    return static_cast<i32>(lesser<i64>(greater<i64>(entry, least), rows));
  }

  // The third.
  MOIETY_INLINE GroupRows between(i32 /*group*/, i32 previous_end, i32 end) const {
    return {previous_end, end};
  }

  // With no walk, for entries that Moiety's own sort wrote.
  MOIETY_INLINE i64 trusted_size(i32 group) const {
    return source[group] - (group > 0 ? source[group - 1] : 0);
  }
};

}  // namespace moiety
