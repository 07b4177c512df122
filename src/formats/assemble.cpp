#include "src/formats/assemble.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "src/formats/act_order.h"
#include "src/formats/mover.h"

namespace moiety::formats {
namespace {

using ops::describe;

// The members of Layout that give the height of an array's blocks. It is 0 where the array is absent.
constexpr std::array kHeights{&Layout::block_rows, &Layout::global_rows, &Layout::group_rows};

// Finds the tallest blocks of rows within which nothing changes.
class CommonHeight {
 public:
  // Rows from `first` on come from blocks of this height, in their order.
  void add(i32 height, i32 first, i32 rows) {
    tallest_ = greater(tallest_, height);
    if (rows > 0) changes_at(first);
    if (height < rows) changes_at(height);
  }
  void changes_at(i32 row) { divisor_ = std::gcd(divisor_, row); }

  i32 of(i32 rows) const {
    if (tallest_ == 0) return 0;
    return divisor_ != 0 ? divisor_ : tallest_ >= rows ? tallest_ : kWhole;
  }

 private:
  i32 tallest_ = 0, divisor_ = 0;
};

Layout selected_layout(const Layout& whole, const Selection& selection) {
  Layout layout = whole;
  layout.experts = static_cast<i32>(selection.experts.size());
  layout.n = static_cast<i32>(selection.rows.size());
  layout.k = selection.columns;
  for (i32 Layout::*member : kHeights) {
    const i32 height = whole.*member;
    CommonHeight common;
    common.add(height, 0, 0);
    for (i32 row = 1; height > 0 && row < layout.n; ++row) {
      if (selection.rows[row - 1] / height != selection.rows[row] / height) common.changes_at(row);
    }
    layout.*member = common.of(layout.n);
  }
  if (layout.group_rows > 0) {
    if (layout.k < whole.k) layout.block_columns = kUneven;
    return layout;
  }
  const i32 head = layout.block_columns - selection.first_column % layout.block_columns;
  if (head < layout.k) layout.block_columns = std::gcd(head, layout.block_columns);
  return layout;
}

Layout joined_layout(std::span<const Quantized> parts, int axis, i32 extent) {
  Layout layout = parts[0].layout();
  (axis == 0 ? layout.experts : layout.n) = extent;
  for (i32 Layout::*member : kHeights) {
    CommonHeight common;
    i32 first = 0;
    for (const Quantized& part : parts) {
      common.add(part.layout().*member, first, part.layout().n);
      if (axis == 1) first += part.layout().n;
    }
    layout.*member = common.of(layout.n);
  }
  i32 even_columns = 0;
  for (const Quantized& part : parts) {
    const Layout& own = part.layout();
    if (own.zeros != DType::none) layout.zeros = own.zeros;
    if (layout.group_rows == 0) continue;
    const i32 groups = own.group_rows > 0 ? own.groups : blocks_in(own.k, own.block_columns);
    layout.groups = greater(layout.groups, groups);
    if (groups > 1) even_columns = std::gcd(even_columns, own.even_columns());
  }
  if (even_columns > 0) layout.block_columns = even_columns;
  return layout;
}

// An expert of some weights.
struct Origin {
  const Quantized* weights;
  i32 expert;
};

// The arrays of experts whose weights are laid out alike, but for their number of experts.
StoredArrays gathered(Mover& mover, std::span<const Origin> origins) {
  StoredArrays arrays = stored_arrays(*origins[0].weights);
  constexpr size_t kOrders = kPlainParts;  // the last table
  std::vector<char*> tables((kOrders + 1) * origins.size());
  for (size_t index = 0; index < origins.size(); ++index) {
    const StoredArrays own = stored_arrays(*origins[index].weights);
    for (size_t part = 0; part < kPlainParts; ++part)
      tables[part * origins.size() + index] =
          static_cast<char*>(own[part].of_expert(origins[index].expert).data);
    tables[kOrders * origins.size() + index] =
        reinterpret_cast<char*>(own[kCodes].order.column_of_place(origins[index].expert));
  }
  char* const* const table = mover.upload<char*>(tables);
  for (size_t part = 0; part < kPlainParts; ++part) {
    arrays[part].table = table + part * origins.size();
    arrays[part].order_table = table + kOrders * origins.size();
  }
  return arrays;
}

// Neighbours that are laid out alike take one launch together, so that joining many experts takes few.
void join_experts(Mover& mover, const Quantized& result, std::span<const Quantized> parts) {
  std::vector<Origin> origins;
  for (const Quantized& part : parts) {
    for (i32 expert = 0; expert < part.layout().experts; ++expert) origins.push_back({&part, expert});
  }
  const auto differ = [](const Origin& a, const Origin& b) {
    Layout layout = a.weights->layout();
    layout.experts = b.weights->layout().experts;
    return layout != b.weights->layout() || a.weights->form() != b.weights->form();
  };
  for (auto first = origins.begin(); first != origins.end();) {
    const auto last = std::adjacent_find(first, origins.end(), differ);
    const std::span run(first, last == origins.end() ? last : last + 1);
    mover.fill(result.view(static_cast<i32>(first - origins.begin()), static_cast<i32>(run.size())),
               gathered(mover, run));
    first = first + std::ssize(run);
  }
}

void join_rows(Mover& mover, const Quantized& result, std::span<const Quantized> parts) {
  const Layout& layout = result.layout();
  i32 first = 0;
  for (const Quantized& part : parts) {
    const i32 rows = part.layout().n;
    if (rows > 0)
      mover.fill(result, stored_arrays(part), {layout.experts, rows, first, first + rows == layout.n});
    first += rows;
  }
}

void require_alike(const Quantized& first, const Quantized& other, size_t number, int axis) {
  const Layout &a = first.layout(), &b = other.layout();
  const auto require = [&](const char* what, auto expected, auto given) {
    if (expected == given) return;
    fail(MOIETY_BAD_VALUE, what, " is ", describe(given), " in part ", number, ", but ", describe(expected),
         " in part 0; expected the same");
  };
  require("the device", first.place().device, other.place().device);
  require("the format", a.format, b.format);
  require("the number of columns", a.k, b.k);
  axis == 0 ? require("the number of rows", a.n, b.n)
            : require("the number of experts", a.experts, b.experts);
  require("the codes' dtype", a.codes, b.codes);
  require("the scales' dtype", a.scales, b.scales);
  if (a.group_rows == 0 && b.group_rows == 0)
    require("the group size", lesser(a.block_columns, a.k), lesser(b.block_columns, b.k));
  require("whether there is a global scale", a.global_rows > 0, b.global_rows > 0);
  require("whether the global scale divides", a.globals_divide, b.globals_divide);
}

}  // namespace

Quantized select(const Quantized& whole, const Selection& selection, const Context& context) {
  Mover mover(whole.place(), context);
  const Quantized result(selected_layout(whole.layout(), selection), whole.place(), context);
  if (selection.experts.empty()) return result;
  // Each table that is sent to a GPU costs a wait, and most cuts need neither.
  const auto is_run = [](std::span<const i64> indices) {
    return std::ranges::adjacent_find(indices, [](i64 a, i64 b) { return b != a + 1; }) == indices.end();
  };
  const Layout& layout = result.layout();
  transfer::Window window{layout.experts, layout.n, 0, true, nullptr, selection.first_column};
  if (!is_run(selection.rows) || (layout.n > 0 && selection.rows[0] != 0))
    window.source_rows = mover.upload<i32>(std::vector<i32>(selection.rows.begin(), selection.rows.end()));
  if (is_run(selection.experts)) {
    mover.fill(result, stored_arrays(whole.view(static_cast<i32>(selection.experts[0]), layout.experts)),
               window);
    return result;
  }
  std::vector<Origin> origins;
  for (const i64 expert : selection.experts) origins.push_back({&whole, static_cast<i32>(expert)});
  mover.fill(result, gathered(mover, origins), window);
  return result;
}

Quantized concatenate(std::span<const Quantized> parts, int axis, const Context& context) {
  DType zeros = DType::none;
  i64 extent = 0;
  for (size_t number = 0; number < parts.size(); ++number) {
    const Layout& layout = parts[number].layout();
    require_alike(parts[0], parts[number], number, axis);
    if (layout.zeros != DType::none && zeros != DType::none && layout.zeros != zeros) {
      fail(MOIETY_BAD_VALUE, "the zeros of part ", number, " are ", describe(layout.zeros),
           ", but earlier ones are ", describe(zeros), "; expected the same");
    }
    if (layout.zeros != DType::none) zeros = layout.zeros;
    extent += axis == 0 ? layout.experts : layout.n;
  }
  if (extent > (axis == 0 ? kMaxExperts : kMaxExtent)) {
    fail(MOIETY_BAD_VALUE, "the parts have ", extent, axis == 0 ? " experts" : " rows", "; expected at most ",
         axis == 0 ? kMaxExperts : kMaxExtent);
  }
  Mover mover(parts[0].place(), context);
  Layout layout = joined_layout(parts, axis, static_cast<i32>(extent));
  if (axis == 1 && layout.group_rows > 0 && share_their_groups(mover, parts)) layout.group_rows = kWhole;
  const Quantized result(layout, parts[0].place(), context);
  axis == 0 ? join_experts(mover, result, parts) : join_rows(mover, result, parts);
  return result;
}

}  // namespace moiety::formats
