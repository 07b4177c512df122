#include "src/ops/saved_routing.h"

#include "src/ops/offsets.h"

namespace moiety::ops {

void SavedRouting::check(const Backend& backend, Device device, const Slots& slots, Stream stream) const {
  if (!checks_indices(device)) return;
  const i32 rows = slots.tokens * slots.top_k;
  const std::vector<i64> words = backend.read(offsets_view(), slots.experts + 2 * rows, stream);
  const auto require = [&](i64 index, i64 least, i64 most) {
    if (words[index] >= least && words[index] <= most) return;
    fail(MOIETY_BAD_VALUE, "routing[", index, "] is ", words[index], "; expected ", least, " to ", most,
         ", in the array that the forward call saved");
  };
  if (words.empty()) return;
  i64 used = 0;
  for (i32 expert = 0; expert < slots.experts; used = words[expert++]) require(expert, used, rows);
  for (i32 slot = 0; slot < rows; ++slot) require(slots.experts + slot, -1, used - 1);
  for (i32 row = 0; row < rows; ++row) require(slots.experts + rows + row, 0, slots.tokens - 1);
}

}  // namespace moiety::ops
