// What turns a quantized operand's codes into values: (code - zero_point) * scale + zero.
#pragma once

#include "kernels/common/formats/column_order.h"
#include "kernels/common/formats/scale_layout.h"
#include "kernels/common/formats/weight_form.h"
#include "kernels/common/views/groups.h"

namespace moiety {

// Of a paired type, the matrix counts bytes, and the low nibble is the even column.
MOIETY_INLINE float load_code(DType type, const Matrix& codes, i64 row, i32 column) {
  if (!is_narrow(type)) return codes.load(type, row, column);
  const u32 byte =
      static_cast<const u8*>(codes.data)[codes.index(row, is_paired(type) ? column / 2 : column)];
  return decode(type, is_paired(type) ? byte >> column % 2 * 4 & 15 : byte);
}

struct Affine {
  float zero_point = 0, scale = 1;
  float zero = -0.0F;  // adding it changes nothing, not even the sign of a zero

  MOIETY_INLINE float operator()(float code) const { return (code - zero_point) * scale + zero; }
};

// A dense [experts, rows, columns] array with one element for each block of the weights.
struct Grid {
  void* data;
  i32 rows, columns;
  i32 block_rows, block_columns;
  DType type;  // `none` if absent

  MOIETY_INLINE bool present() const { return type != DType::none; }
  // Where the elements for a row of the weights start.
  MOIETY_INLINE i64 start_of(i32 expert, i32 row) const {
    return (i64{expert} * rows + row / block_rows) * columns;
  }
  MOIETY_INLINE const char* address(i32 expert, i32 row) const {
    return static_cast<const char*>(data) + start_of(expert, row) * bytes_of(type);
  }
};

// What the tensor cores' decoding of packed weights must know of their values. Packing works it out, and it
// lies in a row of words for each expert, so that it moves with the expert.
struct Bounds {
  // kUnit is a power of two that no scale exceeds. The decoders read some NaNs as numbers, so there is a bit
  // for each row that holds one, from kNanRows on, and kAnyNan says whether any bit is set.
  enum Word : u8 { kUnit, kAnyNan, kNanRows };
  // Ordinary weights would underflow beside a larger unit. A scale that is larger still counts as infinite.
  static constexpr float kMostUnit = 0x1p64F;
  static constexpr float kLeastUnit = 0x1p-100F;
  static constexpr float kZeroWeight = 0x1p-7F;  // an added zero counts as a scale this much smaller
  static constexpr float kFp4Room = 8;  // FP4 that the hardware converts reaches bfloat16 this much smaller
  static constexpr float kFoldingRoom = 64;  // likewise, integers whose scales are folded

  u32* words;
  i32 stride;

  static MOIETY_INLINE constexpr bool marks_rows(packed::Unit unit) {
    return unit.form.is_packed() && (is_fp8(unit.codes) || unit.form.scales == DType::e8m0);
  }
  static MOIETY_INLINE constexpr i32 words_for(packed::Unit unit, i32 rows) {
    if (marks_rows(unit)) return kNanRows + ceil_div(rows, 32);
    return unit.form.scales != DType::none ? kUnit + 1 : 0;
  }

  // In bfloat16 a unit only makes room for a decoder's deficit. That is small for integers, unless their
  // scales are folded, and e4m3 scales are bounded. Decoding to FP8 finds a unit for each stage.
  static MOIETY_INLINE constexpr bool unit_varies(DType type, packed::Unit unit) {
    if (unit.form.scales == DType::none || is_fp8(type)) return false;
    return type != DType::bf16 || packed::folds_scales(type, unit) ||
           (has_floats(unit) && unit.form.scales != DType::e4m3);
  }

  // 4-bit integers reach `type` too small by this power of two.
  static MOIETY_INLINE constexpr int nibble_deficit(DType type) { return type == DType::bf16 ? 6 : 9; }

  MOIETY_INLINE u32* of(i32 expert) const { return words + i64{expert} * stride; }

  // An expert's first two words, where the form has them. Loading them is apart from using them, so that a
  // kernel can ask early.
  struct Header {
    u32 unit, any_nan;
  };

  MOIETY_INLINE Header header(DType type, packed::Unit unit, i32 expert) const {
    return {unit_varies(type, unit) ? of(expert)[kUnit] : 0, marks_rows(unit) ? of(expert)[kAnyNan] : 0};
  }

  // What packed scales are divided by while their weights are decoded to `type`. In float16 it puts the
  // weights near the top of the range.
  static MOIETY_INLINE float unit_for(DType type, packed::Unit unit, Header header) {
    if (!unit.form.is_packed() || is_fp8(type)) return 1;
    if (unit.form.scales == DType::none && is_paired(unit.codes) && !has_floats(unit))
      return static_cast<float>(1 << nibble_deficit(type));
    const float room = packed::folds_scales(type, unit)                                  ? kFoldingRoom
                       : type == DType::bf16 && unit.in_order() && is_paired(unit.codes) ? kFp4Room
                                                                                         : 1;
    if (!unit_varies(type, unit)) return unit.form.scales == DType::e4m3 ? 512 * room : 1;
    const float own = greater(float_of(header.unit) * room, type == DType::bf16 ? 1 : float{kLeastUnit});
    return has_floats(unit) || type == DType::bf16 ? own : own / 64;
  }

  MOIETY_INLINE float unit_for(DType type, packed::Unit unit, i32 expert) const {
    return unit_for(type, unit, header(type, unit, expert));
  }

  MOIETY_INLINE bool has_nan(i32 expert) const { return of(expert)[kAnyNan] != 0; }
  MOIETY_INLINE bool has_nan(i32 expert, i32 row) const {
    return (of(expert)[kNanRows + static_cast<u32>(row) / 32] >> static_cast<u32>(row) % 32 & 1) != 0;
  }

 private:
  static MOIETY_INLINE constexpr bool has_floats(packed::Unit unit) {
    return is_fp8(unit.codes) || unit.codes == DType::e2m1x2;
  }
};

// Weights with no scales are their codes. Scales and zeros that are packed with the codes are absent here.
struct WeightScales {
  Grid scales;
  Grid zeros;    // shaped like the scales: zero points if int16, and otherwise added
  Grid globals;  // float32 in one column: they multiply the scales, or divide them
  Grid groups;   // int32: each column's scale, for weights whose groups are not runs of columns
  bool globals_divide;
  Bounds bounds;      // of packed weights
  ColumnOrder order;  // of sorted ones

  MOIETY_INLINE float with_global(float scale, float global) const {
    return globals_divide ? scale / global : scale * global;
  }
};

// All the scales of a row that hold for the whole of it, for a form that has `row_factors`. Loading them is
// apart from using them, so that a kernel can work meanwhile.
class RowFactor {
 public:
  RowFactor() = default;

  MOIETY_INLINE RowFactor(const WeightScales& all, const WeightForm& form, i32 expert, i32 row) {
    if (has_globals(all, form)) global_ = *reinterpret_cast<const float*>(all.globals.address(expert, row));
    if (!has_scales(all, form)) return;
    const void* const scale = all.scales.address(expert, row);
    const int bytes = bytes_of(all.scales.type);
    scale_ = bytes == 4   ? *static_cast<const u32*>(scale)
             : bytes == 2 ? *static_cast<const u16*>(scale)
                          : *static_cast<const u8*>(scale);
  }

  MOIETY_INLINE float value(const WeightScales& all, const WeightForm& form) const {
    const float scale = has_scales(all, form) ? scale_of_bits(all.scales.type, scale_) : 1;
    return has_globals(all, form) ? all.with_global(scale, global_) : scale;
  }

  static MOIETY_INLINE float of(const WeightScales& all, const WeightForm& form, i32 expert, i32 row) {
    return RowFactor(all, form, expert, row).value(all, form);
  }

  // The form alone often tells, and a kernel then has no code for them.
  static MOIETY_INLINE bool has_scales(const WeightScales& all, const WeightForm& form) {
    return form.scales == DType::none && all.scales.present();
  }
  static MOIETY_INLINE bool has_globals(const WeightScales& all, const WeightForm& form) {
    return !form.is_fp8() && all.globals.present();
  }

 private:
  u32 scale_ = 0;  // as it is stored
  float global_ = 1;
};

// The scales of one row of one expert.
class RowScales {
 public:
  MOIETY_INLINE RowScales(const WeightScales& all, i32 expert, i32 row)
      : all_(all),
        expert_(expert),
        start_(all.scales.present() ? all.scales.start_of(expert, row) : 0),
        groups_(all.groups.present()
                    ? static_cast<const i32*>(all.groups.data) + all.groups.start_of(expert, row)
                    : nullptr),
        global_(all.globals.present()
                    ? static_cast<const float*>(all.globals.data)[all.globals.start_of(expert, row)]
                    : 1) {}

  MOIETY_INLINE Affine at(i32 column) const {
    if (!all_.scales.present()) return {};
    return of_group(groups_ != nullptr ? named_group(column) : column / all_.scales.block_columns);
  }

  // Of any arrangement. The column of sorted weights is a place.
  MOIETY_INLINE Affine at(packed::Unit unit, const Matrix& codes, i32 row, i32 column) const {
    if (unit.form.scales == DType::none) return at(column);
    const char* const start = packed::unit_at(codes, row, column);
    const i32 index = unit.index_of(row % packed::kRows, column % packed::kDepth / unit.form.group);
    return affine(unit.form.scales, start + unit.scales(), unit.form.zeros, start + unit.zeros(), index);
  }

  MOIETY_INLINE float weight(packed::Unit unit, const Matrix& codes, i32 row, i32 column) const {
    if (!unit.form.is_packed()) return at(column)(load_code(unit.codes, codes, row, column));
    if (unit.form.sorted) column = all_.order.place_in(all_.order.place_of_column(expert_)[column]);
    const char* const start = packed::unit_at(codes, row, column);
    const float code = decode(unit.codes, unit.code_at(start, row % packed::kRows, column % packed::kDepth));
    return at(unit, codes, row, column)(code);
  }

  // The scale of its `block`th run of columns.
  MOIETY_INLINE float of_block(i32 block) const { return of_group(block).scale; }

  // Calls `visit(from, to, affine)` for runs of columns that together are [first, end).
  template <class Visit>
  MOIETY_INLINE void for_each_run(i32 first, i32 end, const Visit& visit) const {
    if (!all_.scales.present()) return visit(first, end, Affine{});
    const i32 width = groups_ != nullptr ? 1 : all_.scales.block_columns;
    for (i32 run = first / width; first < end; ++run) {
      const auto stop = static_cast<i32>(lesser<i64>((i64{run} + 1) * width, end));
      visit(first, stop, of_group(groups_ != nullptr ? named_group(run) : run));
      first = stop;
    }
  }

 private:
  // The caller may write anything into the array, so it is clamped.
  MOIETY_INLINE i32 named_group(i32 column) const {
    return static_cast<i32>(lesser<u32>(groups_[column], all_.scales.columns - 1));
  }

  MOIETY_INLINE Affine affine(DType scale_type, const void* scales, DType zero_type, const void* zeros,
                              i64 index) const {
    Affine result{.scale = all_.with_global(load_scale(scale_type, scales, index), global_)};
    if (zero_type == DType::none) return result;
    const float zero = load_scale(zero_type, zeros, index);
    if (zero_type == DType::int16) {
      result.zero_point = zero;
    } else {
      result.zero = zero;
    }
    return result;
  }

  MOIETY_INLINE Affine of_group(i32 group) const {
    return affine(all_.scales.type, all_.scales.data, all_.zeros.type, all_.zeros.data, start_ + group);
  }

  const WeightScales& all_;
  i32 expert_;
  i64 start_;
  const i32* groups_;
  float global_;
};

// Where a group's rows start: in x, and in swizzled scales, which pad each group to whole tiles.
struct GroupStart {
  i32 row;
  i64 padded_row;
};

// Which scales of x a kernel is compiled for. The first three are what FP8 MMA takes.
enum class ScaleSpan : u8 {
  none,    // at most one value, on the host
  row,     // float32 on the device, one for each row
  block,   // likewise, for each kFp8Block columns of a row
  narrow,  // one of those two, in another type
  finer,   // for fewer columns
  // For block-scaled MMA: bytes of the same type and span as the weights' own. Each four of a row are an
  // aligned word, and those past its end are 0. They may be swizzled.
  micro,
};

// The scales of a quantized x: one for each row and run of `block_columns` columns.
struct InputScales {
  Matrix values;  // if its data is null, `host_value` serves all
  float host_value;
  i32 block_columns;
  i32 swizzled_bytes;  // the length of `values`, if they are flat and swizzled; otherwise 0
  DType type;          // `none` if absent

  MOIETY_INLINE bool present() const { return type != DType::none; }

  // For scales that are one value at most.
  MOIETY_INLINE float single_or(float otherwise) const {
    if (!present()) return otherwise;
    return values.data == nullptr ? host_value : load_float(type, values.data, 0);
  }

  MOIETY_INLINE ScaleSpan span() const {
    if (values.data == nullptr) return ScaleSpan::none;
    if (block_columns < kFp8Block) return ScaleSpan::finer;
    if (type != DType::fp32) return ScaleSpan::narrow;
    return block_columns == kFp8Block ? ScaleSpan::block : ScaleSpan::row;
  }

  // Offsets on a GPU are not checked, so a scale past the end counts as 0.
  MOIETY_INLINE float at(GroupStart group, i32 row, i32 column, i32 columns) const {
    if (type == DType::none) return 1;
    if (values.data == nullptr) return host_value;
    const i32 block = column / block_columns;
    if (swizzled_bytes == 0) return load_scale(type, values.data, values.index(row, block));
    const i64 index = scale_layout::Shape::of(0, columns, block_columns, false)
                          .swizzled_index(group.padded_row + row - group.row, block);
    return index < swizzled_bytes ? load_scale(type, values.data, index * values.column_stride) : 0;
  }

  // It matters only to swizzled scales.
  MOIETY_INLINE GroupStart start_of(const Groups& groups, i32 group) const {
    GroupStart start{};
    for (i32 earlier = 0; swizzled_bytes > 0 && earlier < group; ++earlier) {
      const GroupRows rows = groups.after(start.row, earlier);
      start = {rows.end, start.padded_row + round_up(rows.size(), scale_layout::kTileRows)};
    }
    return {groups.between(group, start.row, start.row).begin, start.padded_row};
  }
};

}  // namespace moiety
