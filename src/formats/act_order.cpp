#include "src/formats/act_order.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace moiety::formats {
namespace {

// A gate and an up have two rows of groups between them. Each row that is compared costs a wait.
constexpr i32 kMostRowsCompared = 2;

struct Census {
  i32 run = 0;  // once a row is sorted, runs of any divisor of this lie within one group
  bool has_empty = false;

  // `named` is rows of `k`.
  Census(std::span<const i32> named, i32 k, i32 count) {
    if (count > k || count == 0) {
      run = kUneven;
      return;
    }
    std::vector<i32> sizes;
    for (size_t first = 0; first < named.size(); first += k) {
      sizes.assign(count, 0);
      for (const i32 group : named.subspan(first, k)) ++sizes[lesser<u32>(group, count - 1)];
      for (i32 group = 0, end = sizes[0]; end < k; end += sizes[++group]) run = std::gcd(run, end);
      has_empty = has_empty || std::ranges::count(sizes, 0) > 0;
    }
  }
};

// Even groups are all of one size, but that the last may be smaller.
i32 size_for(std::span<const i32> named, i32 k, i32 count) {
  const Census census(named, k, count);
  const i32 size = census.run > 0 ? census.run : greater(k, 1);
  return !census.has_empty && blocks_in(k, size) == count ? size : kUneven;
}

std::span<const i32> groups_of(const Quantized& on_host) {
  const std::span<std::byte> bytes = on_host.memory_of(on_host.arrays()[kGroups]);
  return {reinterpret_cast<const i32*>(bytes.data()), bytes.size() / sizeof(i32)};
}

}  // namespace

i32 size_of_groups(Mover& mover, const StoredArray& groups, i32 experts, i32 count) {
  return size_for(mover.read_row(groups, experts), groups.columns, count);
}

bool share_their_groups(Mover& mover, std::span<const Quantized> parts) {
  std::optional<std::vector<i32>> first;
  for (const Quantized& part : parts) {
    const Layout& layout = part.layout();
    const i32 height = layout.group_rows > 0 ? layout.group_rows : kWhole;
    if (blocks_in(layout.n, height) > kMostRowsCompared) return false;
    for (i32 band = 0; band < blocks_in(layout.n, height); ++band) {
      StoredArray groups = stored_arrays(part)[kGroups];
      if (band > 0) groups.data += band * groups.row_stride;
      std::vector<i32> own = mover.read_row(groups, layout.experts);
      if (first && own != *first) return false;
      first = std::move(own);
    }
  }
  return true;
}

bool has_groups_as_said(const Quantized& on_host) {
  const Layout& layout = on_host.layout();
  return layout.group_rows == 0 || layout.even_columns() == kUneven ||
         Census(groups_of(on_host), layout.k, layout.groups).run % layout.even_columns() == 0;
}

Quantized with_groups_examined(const Quantized& on_host, const Context& context) {
  Layout layout = on_host.layout();
  if (layout.group_rows == 0 || (layout.block_columns != kWhole && has_groups_as_said(on_host)))
    return on_host;
  Mover mover(on_host.place(), context);
  layout.block_columns = size_for(groups_of(on_host), layout.k, layout.groups);
  if (share_their_groups(mover, {&on_host, 1})) layout.group_rows = kWhole;
  return mover.make(layout, stored_arrays(on_host));
}

}  // namespace moiety::formats
