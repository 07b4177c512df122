// Quantized weights: a few dense arrays, which a GPU may keep packed. Every format and every checkpoint is a
// case of
//
//   w[e, n, k] = (code - zero_point) * scale * global + zero
//
// where all but the code are constant over blocks of rows and columns.
#pragma once

#include <array>
#include <string_view>

#include "src/backend/device.h"
#include "src/backend/format_backend.h"
#include "src/backend/names.h"

namespace moiety::formats {

// Beyond naming the arrays' usual form, it says how a card with FP8 would quantize x.
enum class Format : u8 { fp8, fp8_channel, fp8_block, int8, int4, mxfp8, mxfp4, nvfp4 };

inline constexpr auto kFormatNames = std::to_array<std::string_view>(
    {"fp8", "fp8_channel", "fp8_block", "int8", "int4", "mxfp8", "mxfp4", "nvfp4"});

inline std::string_view describe(Format format) { return kFormatNames[static_cast<size_t>(format)]; }
Format parse_format(std::string_view name);
inline bool is_fp8(Format format) { return format <= Format::fp8_block; }

// A block that is as long as any matrix.
constexpr i32 kWhole = kMaxExtent;

struct Layout {
  Format format;
  i32 experts, n, k;
  DType codes, scales;
  DType zeros = DType::none;
  i32 block_rows = 1, block_columns = kWhole;  // of the scales and the zeros
  i32 global_rows = 0;                         // that share a global scale; 0 if there are none
  bool globals_divide = false;
  // Where each column names its group: the rows that share those names, and the number of groups.
  i32 group_rows = 0, groups = 0;
};

struct Place {
  ops::Device device;
  const FormatBackend* backend;
};

Place host();

// The blocks that cover `extent`.
constexpr i32 blocks_in(i32 extent, i32 block) { return static_cast<i32>(ceil_div<i64>(extent, block)); }

// Copies share their arrays, which nobody writes once they are filled.
class Quantized {
 public:
  static constexpr auto kArrayNames =
      std::to_array<std::string_view>({"codes", "scales", "zeros", "global_scales", "groups"});
  using Arrays = std::array<Grid, kArrayNames.size()>;

  // Plain, with arrays that are yet to be filled.
  Quantized(const Layout& layout, Place place);

  // With no memory, so that they are good only for planning.
  static Quantized described(const Layout& layout, ops::Device device, WeightForm form) {
    return {layout, device, form};
  }

  // With no addresses.
  static Arrays arrays_of(const Layout& layout);
  static size_t bytes_of(const Layout& layout, const Grid& array);

  const Layout& layout() const { return layout_; }
  Place place() const { return place_; }
  const WeightForm& form() const { return form_; }
  size_t bytes() const;
  // Of plain weights.
  const Arrays& arrays() const { return arrays_; }
  const Grid& codes() const { return arrays_[0]; }
  // As the kernels read them.
  WeightScales scales() const;
  Experts experts() const;

  // It shares the arrays that both forms have. The others are yet to be filled.
  Quantized in_form(WeightForm form, float unit) const;
  // In the form that `place` keeps. It waits for the copy, if there is one.
  Quantized to(Place place) const;
  // Of a pass that reads `values`, if it reads any.
  conversion::Params params(conversion::Pass pass, DType type, const Experts& values) const;
  dequantize::Params dequantizing(DType type, const Experts& out) const;

 private:
  // After the plain arrays come packed units, and the float32 copy of an FP8 format's block scales.
  static constexpr size_t kUnits = kArrayNames.size(), kWideScales = kUnits + 1;

  Quantized(const Layout& layout, ops::Device device, WeightForm form)
      : layout_(layout), place_{device, nullptr}, form_(form), arrays_(arrays_of(layout)) {}

  size_t bytes_of(size_t part) const;
  void allocate_missing();

  Layout layout_;
  Place place_;
  WeightForm form_{};
  float unit_ = 1;
  Arrays arrays_;
  std::array<Memory, kWideScales + 1> parts_;  // null where the form has none
};

}  // namespace moiety::formats
