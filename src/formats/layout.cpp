#include "src/formats/layout.h"

#include <algorithm>
#include <numeric>

#include "src/support/error.h"
#include "src/support/join.h"

namespace moiety::formats {
namespace {

// The columns under one packed scale, if sorting leaves no gaps between the groups; otherwise 0.
i32 gapless_run(const Layout& layout) {
  const i32 run = layout.groups == 1 ? packed::kDepth : std::gcd(layout.even_columns(), packed::kDepth);
  return run >= ColumnOrder::kRun ? run : 0;
}

i64 places_of(const Layout& layout) {
  return ColumnOrder::places_for(layout.k, layout.groups, gapless_run(layout) == 0);
}

// All of an expert's rows meet the same rows of x, and so must have one order.
WeightForm sorted_form(const Layout& layout) {
  if (layout.group_rows < layout.n || layout.groups == 0 || layout.groups > ColumnOrder::kMostColumns ||
      layout.k > ColumnOrder::kMostColumns || places_of(layout) > ColumnOrder::kMostPlaces)
    return {};
  return {.arrangement = Arrangement::packed,
          .scales = layout.scales,
          .zeros = layout.zeros,
          .group = static_cast<u8>(greater(gapless_run(layout), ColumnOrder::kRun)),
          .sorted = true};
}

}  // namespace

Format parse_format(std::string_view name) {
  const auto* const found = std::ranges::find(kFormatNames, name);
  if (found == kFormatNames.end())
    fail(MOIETY_BAD_VALUE, "format is '", name, "'; expected ", alternatives(kFormatNames));
  return static_cast<Format>(found - kFormatNames.begin());
}

WeightForm form_for(const Layout& layout, TensorCores cores) {
  const bool empty = layout.experts == 0 || layout.n == 0 || layout.k == 0;
  if (cores == TensorCores::none || empty) return {};
  if (layout.group_rows > 0) return sorted_form(layout);
  const bool has_zeros = layout.zeros != DType::none;
  const bool whole_rows = layout.block_columns >= layout.k;
  const bool by_row = whole_rows && !has_zeros;
  const bool factors = by_row || layout.global_rows > 0;

  if (cores >= TensorCores::fp8 && is_fp8(layout.format) && is_fp8(layout.codes) && !has_zeros &&
      layout.global_rows == 0 && layout.k % kVectorBytes == 0) {
    const bool blocks = layout.block_columns == kFp8Block && layout.block_rows % kFp8StripRows == 0;
    if (blocks) {
      return {.arrangement = Arrangement::fp8_blocks,
              .square_blocks = layout.block_rows % kFp8Block == 0,
              .narrow_scales = layout.scales == DType::fp32 ? DType::none : layout.scales};
    }
    if (by_row) return {.arrangement = Arrangement::fp8_rows, .row_factors = true};
  }
  if (by_row) return {Arrangement::packed, factors};
  const i32 group = whole_rows ? packed::kDepth : std::gcd(layout.block_columns, packed::kDepth);
  const bool floats = is_fp8(layout.codes) || layout.codes == DType::e2m1x2;
  if (group < scale_layout::kNvfp4Block || (floats && has_zeros)) return {};
  WeightForm form{Arrangement::packed, factors, layout.scales, layout.zeros, static_cast<u8>(group)};
  // A cut may have left other groups than the format's own.
  form.in_order = cores == TensorCores::fp4 && has_microscales(layout.format) &&
                  group == scale_layout::block_under(layout.scales);
  return form;
}

ColumnOrder order_of(const Layout& layout, const WeightForm& form) {
  if (!form.sorted) return {};
  return {.columns = layout.k, .places = static_cast<i32>(places_of(layout)), .groups = layout.groups};
}

Arrays arrays_of(const Layout& layout, const WeightForm& form) {
  const auto grid = [&](DType type, i32 block_rows, i32 block_columns) {
    if (type == DType::none || block_rows == 0) return Grid{};
    return Grid{nullptr,
                blocks_in(layout.n, block_rows),
                blocks_in(layout.k, block_columns),
                block_rows,
                block_columns,
                type};
  };
  const auto by_group = [&](DType type) {
    Grid array = grid(type, layout.block_rows, layout.block_columns);
    if (array.present() && layout.group_rows > 0) array.columns = layout.groups;
    return array;
  };
  Grid globals = grid(DType::fp32, layout.global_rows, kWhole);
  if (globals.present()) globals.columns = 1;
  Arrays arrays{grid(layout.codes, 1, is_paired(layout.codes) ? 2 : 1), by_group(layout.scales),
                by_group(layout.zeros), globals, grid(DType::int32, layout.group_rows, 1)};
  if (!form.is_packed()) return arrays;

  const packed::Unit unit{layout.codes, form};
  const ColumnOrder order = order_of(layout, form);
  if (order.present()) arrays[kOrder] = {nullptr, 1, order.entries(), 1, 1, DType::int16};
  const i64 strip_bytes = i64{unit.bytes()} * blocks_in(greater(layout.k, order.places), packed::kDepth);
  if (strip_bytes > kMaxExtent)
    fail(MOIETY_BAD_VALUE, "the weights have ", layout.k, " columns; expected fewer, for a GPU to pack them");
  arrays[kCodes] = {};
  if (form.scales != DType::none) arrays[kScales] = arrays[kZeros] = {};
  arrays[kUnits] = {nullptr,     blocks_in(layout.n, packed::kRows), static_cast<i32>(strip_bytes), 1, 1,
                    DType::uint8};
  if (const i32 words = Bounds::words_for(unit, layout.n); words > 0)
    arrays[kBounds] = {nullptr, 1, words, 1, 1, DType::int32};
  return arrays;
}

size_t bytes_of(const Layout& layout, const Grid& array) {
  const double bytes = 1.0 * layout.experts * array.rows * array.columns * moiety::bytes_of(array.type);
  if (bytes > 0x1p52) {
    fail(MOIETY_BAD_VALUE, "the weights have shape [", layout.experts, ", ", layout.n, ", ", layout.k,
         "]; expected some that fit in memory, with at most 2^52 bytes in an array");
  }
  return static_cast<size_t>(bytes);
}

}  // namespace moiety::formats
