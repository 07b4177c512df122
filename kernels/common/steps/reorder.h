// Writes 16-bit rows with their columns in the order of their experts' weights; see ColumnOrder. A place that
// has no column gets 0.
#pragma once

#include "kernels/common/steps/moe.h"

namespace moiety::reorder {

enum class Rows : u8 {
  groups,  // each of the groups' rows goes to the same row of out
  sorted,  // likewise, where the groups come from the offsets of Moiety's own sort
  tokens,  // each token goes to the rows of its slots
};

struct Params {
  Matrix x;
  Matrix out;  // Storage::row_major, with `order.places` columns. Unless x has tokens, it may be x
  ColumnOrder order;
  Rows rows;
  Groups groups;
  const i32* row_of_slot;  // this and `slots` only for Rows::tokens
  Slots slots;
  bool only_x_pending;  // as in GemmParams
};

// How a GPU's launch is divided. A team of warps takes one row of x at a time.
struct Teams {
  i32 threads;
  i32 run;  // the rows of out in one task, but for Rows::groups
};

constexpr int kMostThreads = 1024;
constexpr int kMostTeams = 15;  // each has a named barrier
constexpr int kBatch = 4;       // a thread's loads in flight

struct Arguments {
  Params params;
  Teams teams;
};

}  // namespace moiety::reorder
