#include "src/formats/mover.h"

namespace moiety::formats {

using transfer::Pass;

StoredArrays stored_arrays(const Quantized& weights) {
  const Layout& layout = weights.layout();
  StoredArrays arrays{};
  for (size_t part = 0; part < kPlainParts; ++part) {
    const Grid& grid = weights.arrays()[part];
    StoredArray& array = arrays[part] = StoredArray::dense(grid, layout.k);
    array.indexed = part == kGlobals || (layout.group_rows > 0 && (part == kScales || part == kZeros));
    if (!array.indexed) continue;
    array.columns = grid.columns;
    array.block_columns = 1;
  }
  if (layout.group_rows == 0)
    arrays[kGroups] = {
        .column_stride = layout.block_columns, .encoding = Encoding::runs, .columns = layout.k};
  const packed::Unit unit{layout.codes, weights.form()};
  const ColumnOrder order = weights.scales().order;
  const auto in_units = [&](Part part, i32 offset, DType type) {
    if (type == DType::none) return;
    arrays[part] =
        StoredArray::in_units(weights.experts(), unit, greater(layout.k, order.places), offset, type);
    arrays[part].order = order;
  };
  if (weights.form().is_packed()) in_units(kCodes, 0, layout.codes);
  in_units(kScales, unit.scales(), unit.form.scales);
  in_units(kZeros, unit.zeros(), unit.form.zeros);
  if (layout.group_rows == 0) arrays[kScales].group_size = arrays[kZeros].group_size = layout.block_columns;
  return arrays;
}

Quantized Mover::make(const Layout& layout, const StoredArrays& from) {
  const Quantized result(layout, place_, context_);
  fill(result, from);
  return result;
}

void Mover::fill(const Quantized& to, const StoredArrays& from, const transfer::Window& window) {
  if (window.first_row == 0) zero(to.arrays()[kBounds], window.experts);
  const StoredArrays targets = stored_arrays(to);
  const auto move = [&](Part part) {
    if (targets[part].present())
      run({part == kCodes ? Pass::codes : Pass::values, from[part], targets[part], window,
           to.scales().bounds});
  };
  move(kGroups);
  if (to.form().sorted && window.first_row == 0) sort_columns(to, window.experts);
  for (const Part part : {kCodes, kScales, kZeros, kGlobals}) move(part);
}

void Mover::sort_columns(const Quantized& to, i32 experts) {
  zero(to.arrays()[kOrder], experts);
  for (const Pass pass : {Pass::count, Pass::deal})
    run({pass, stored_arrays(to)[kGroups], {.order = to.scales().order}, {experts, to.layout().groups}});
}

void Mover::zero(const Grid& array, i32 experts) {
  if (array.present()) run({Pass::values, {}, StoredArray::dense(array, array.columns), {experts, 1}});
}

std::vector<i32> Mover::read_row(const StoredArray& array, i32 experts) {
  std::vector<i32> values(static_cast<size_t>(experts) * array.columns);
  const std::span bytes = std::as_writable_bytes(std::span(values));
  const Memory dense = context_.allocate(place_, bytes.size());
  run({Pass::values,
       array,
       StoredArray::dense({dense.get(), 1, array.columns, 1, 1, DType::int32}, array.columns),
       {experts, 1}});
  read(bytes, dense.get());
  return values;
}

std::optional<transfer::Task> Mover::find(const StoredArray& array, i32 experts, i32 rows,
                                          transfer::Expected expected, i32 first_row) {
  u64 found = 0;
  u64* const on_device = upload<u64>({&found, 1});
  run({.pass = Pass::find,
       .from = array,
       .window = {experts, rows, first_row},
       .expected = expected,
       .found = on_device});
  read(std::as_writable_bytes(std::span(&found, 1)), on_device);
  if (found == 0) return std::nullopt;
  const u64 line = ~found / array.columns;
  return transfer::Task{static_cast<i32>(line / rows), first_row + static_cast<i32>(line % rows),
                        static_cast<i32>(~found % array.columns)};
}

std::byte* Mover::upload_bytes(std::span<const std::byte> bytes) {
  std::byte* const copy = scratch_.emplace_back(context_.allocate(place_, bytes.size())).get();
  place_.backend->write(copy, bytes, context_.stream);
  return copy;
}

void Mover::run(const transfer::Params& params) {
  if (params.window.experts == 0 || transfer::tiles_of(params) == 0) return;
  if (step_ == nullptr) {
    step_ = place_.backend->transfer();
    step_->load();
  }
  step_->run(params, context_.stream);
}

}  // namespace moiety::formats
