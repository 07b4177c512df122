// Writes 16-bit rows with their columns in the order of their experts' weights; see ColumnOrder. A place that
// has no column gets 0.
#pragma once

#include "kernels/common/steps/moe.h"

namespace moiety::reorder {

struct Params {
  Matrix x;
  Matrix out;  // Storage::row_major, with `order.places` columns. Unless x has tokens, it may be x
  ColumnOrder order;
  // Either each of the groups' rows goes to the same row of out,
  Groups groups;
  // or, if this is not null, the rows are those of a sort's slots.
  const i32* row_of_slot;
  Slots slots;
  bool x_has_tokens;    // a slot reads its token's row of x, and not its own
  bool only_x_pending;  // as in GemmParams
};

// How a GPU's launch is divided. A team of warps takes one row of x at a time.
struct Teams {
  i32 threads;
  i32 slots;  // of a token, that a team writes for one reading of its row
};

constexpr int kMostThreads = 1024;
constexpr int kMostTeams = 15;  // each has a named barrier
constexpr int kBatch = 4;       // a thread's loads in flight

struct Arguments {
  Params params;
  Teams teams;
};

}  // namespace moiety::reorder
