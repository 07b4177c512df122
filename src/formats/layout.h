// What describes quantized weights, apart from their values. Every format and every checkpoint is a case of
//
//   w[e, n, k] = (code - zero_point) * scale * global + zero
//
// where all but the code are constant over blocks of rows and columns.
#pragma once

#include <array>
#include <string_view>

#include "src/backend/names.h"
#include "src/plan/device.h"

namespace moiety::formats {

// Beyond naming the arrays' usual form, it says how a card with FP8 would quantize x.
enum class Format : u8 { fp8, fp8_channel, fp8_block, int8, int4, mxfp8, mxfp4, nvfp4 };

inline constexpr auto kFormatNames = std::to_array<std::string_view>(
    {"fp8", "fp8_channel", "fp8_block", "int8", "int4", "mxfp8", "mxfp4", "nvfp4"});

inline std::string_view describe(Format format) { return kFormatNames[static_cast<size_t>(format)]; }
Format parse_format(std::string_view name);
inline bool is_fp8(Format format) { return format <= Format::fp8_block; }
inline bool has_microscales(Format format) { return format >= Format::mxfp8; }

// A block that is as long as any matrix.
constexpr i32 kWhole = kMaxExtent;

// The block of an act-order whose groups may have any sizes.
constexpr i32 kUneven = 1;

struct Layout {
  Format format;
  i32 experts, n, k;
  DType codes, scales;
  DType zeros = DType::none;
  i32 block_rows = 1, block_columns = kWhole;  // of the scales and the zeros
  i32 global_rows = 0;                         // that share a global scale; 0 if there are none
  bool globals_divide = false;
  // Where each column names its group: the rows that share those names, and the number of groups. The
  // blocks of columns are then runs of the columns once those are sorted by group.
  i32 group_rows = 0, groups = 0;

  // The same, but of the first release's act-orders too, which said `kWhole` whatever their groups were.
  i32 even_columns() const { return groups > 1 && block_columns >= k ? kUneven : block_columns; }

  bool operator==(const Layout&) const = default;
};

// The blocks that cover `extent`.
constexpr i32 blocks_in(i32 extent, i32 block) { return static_cast<i32>(ceil_div<i64>(extent, block)); }

// The form in which a device keeps such weights. It serves all of that device's tactics.
WeightForm form_for(const Layout& layout, TensorCores cores);

// All that it takes to read the arrays of weights that lie somewhere.
struct KeptLayout {
  Layout layout;
  bool packed = false, in_order = false;

  // A form with those arrays. But for `in_order`, every card that packs some weights packs them alike.
  WeightForm form() const {
    return packed ? form_for(layout, in_order ? TensorCores::fp4 : TensorCores::half) : WeightForm{};
  }
};

// The dense [experts, rows, columns] arrays that can hold weights. Those of a file come first. Packed weights
// have units in place of the codes, and of the scales and zeros that the form names. Sorted ones also have
// a ColumnOrder.
enum Part : u8 { kCodes, kScales, kZeros, kGlobals, kGroups, kUnits, kBounds, kOrder };
constexpr size_t kPlainParts = kUnits;
inline constexpr auto kPartNames = std::to_array<const char*>(
    {"codes", "scales", "zeros", "global_scales", "groups", "units", "bounds", "order"});

using Arrays = std::array<Grid, kPartNames.size()>;

// Both with no addresses.
ColumnOrder order_of(const Layout& layout, const WeightForm& form);
Arrays arrays_of(const Layout& layout, const WeightForm& form = {});
size_t bytes_of(const Layout& layout, const Grid& array);

}  // namespace moiety::formats
