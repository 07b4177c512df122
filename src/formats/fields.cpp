#include "src/formats/fields.h"

#include <algorithm>
#include <charconv>
#include <vector>

#include "src/support/error.h"
#include "src/support/excerpt.h"
#include "src/support/join.h"

namespace moiety::formats {
namespace {

using enum DType;

// A layout's text names its arrays by one of these. Those of a file never change; the number is raised
// whenever the packed ones do.
constexpr auto kArraysNames = std::to_array<std::string_view>({"plain", "packed2", "in_order1"});

constexpr const char* kAll = "all";  // stands for kWhole

// Files depend on every name below.
struct TypeName {
  DType type;
  std::string_view name, stored;
};

constexpr auto kTypeNames = std::to_array<TypeName>({{none, "none", ""},
                                                     {bf16, "bf16", "BF16"},
                                                     {fp16, "fp16", "F16"},
                                                     {fp32, "fp32", "F32"},
                                                     {int32, "int32", "I32"},
                                                     {int16, "int16", "I16"},
                                                     {e4m3, "e4m3", "F8_E4M3"},
                                                     {e5m2, "e5m2", "F8_E5M2"},
                                                     {e2m1x2, "e2m1", "U8"},
                                                     {int8, "int8", "I8"},
                                                     {uint8, "uint8", "U8"},
                                                     {int4x2, "int4", "U8"},
                                                     {uint4x2, "uint4", "U8"},
                                                     {e8m0, "e8m0", "U8"}});

const TypeName& names_of(DType type) { return *std::ranges::find(kTypeNames, type, &TypeName::type); }

struct Count {
  const char* key;
  i32 Layout::*field;
  i32 least, most;
  bool is_block = false;
};

constexpr auto kCounts = std::to_array<Count>({{"experts", &Layout::experts, 0, kMaxExperts},
                                               {"rows", &Layout::n, 0, kMaxExtent},
                                               {"columns", &Layout::k, 0, kMaxExtent},
                                               {"block_rows", &Layout::block_rows, 1, kWhole, true},
                                               {"block_columns", &Layout::block_columns, 1, kWhole, true},
                                               {"global_rows", &Layout::global_rows, 0, kWhole, true},
                                               {"group_rows", &Layout::group_rows, 0, kWhole, true},
                                               {"groups", &Layout::groups, 0, kMaxExtent}});

class Reader {
 public:
  Reader(const Fields& values, const char* where) : values_(values), where_(where) {}

  // Its place among the choices.
  template <class Choices>
  size_t choice(const char* key, const Choices& choices) const {
    const auto found = std::ranges::find(choices, text(key));
    if (found == std::ranges::end(choices)) refuse(key, alternatives(choices));
    return found - std::ranges::begin(choices);
  }

  DType type(const char* key, std::initializer_list<DType> types) const {
    std::vector<std::string_view> names;
    for (const DType each : types) names.push_back(names_of(each).name);
    return std::data(types)[choice(key, names)];
  }

  i32 count(const Count& count) const {
    const std::string& digits = text(count.key);
    if (digits == kAll && count.is_block) return kWhole;
    i32 value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc() || end != digits.data() + digits.size() || value < count.least ||
        value > count.most)
      refuse(count.key, concat(count.least, " to ", count.most));
    return value;
  }

  [[noreturn]] void refuse(const char* key, const std::string& expected) const {
    fail(MOIETY_BAD_VALUE, "has ", key, " '", excerpt(text(key)), "'", where_, "; expected ", expected);
  }

 private:
  const std::string& text(const char* key) const {
    const auto found = values_.find(key);
    if (found == values_.end()) fail(MOIETY_BAD_VALUE, "has no ", key, where_, "; expected one");
    return found->second;
  }

  const Fields& values_;
  const char* where_;
};

// Each format has only some of the types.
Layout read_types(const Reader& fields, Format format) {
  const auto with = [&](std::initializer_list<DType> codes, std::initializer_list<DType> scales,
                        std::initializer_list<DType> zeros = {none}) {
    return Layout{.format = format,
                  .codes = fields.type("codes", codes),
                  .scales = fields.type("scales", scales),
                  .zeros = fields.type("zeros", zeros)};
  };
  switch (format) {
    case Format::int8: return with({int8, uint8}, {fp32, bf16, fp16}, {none, int16, fp32, bf16, fp16});
    case Format::int4: return with({int4x2, uint4x2}, {fp32, bf16, fp16}, {none, int16, fp32, bf16, fp16});
    case Format::mxfp8: return with({e4m3, e5m2}, {e8m0});
    case Format::mxfp4: return with({e2m1x2}, {e8m0});
    case Format::nvfp4: return with({e2m1x2}, {e4m3});
    default: return with({e4m3, e5m2}, {fp32, bf16, fp16, e8m0});
  }
}

// Beside the counts: the arrays, the format, three dtypes, and what the global scales do.
constexpr size_t kOtherFields = 6;

// What a layout's text leaves out.
Fields usual_fields() {
  return {{"zeros", "none"},    {"block_rows", "1"}, {"block_columns", kAll}, {"global_scales", "multiply"},
          {"global_rows", "0"}, {"group_rows", "0"}, {"groups", "0"}};
}

}  // namespace

std::string_view stored_name(DType type) { return names_of(type).stored; }

Fields fields_of(const Layout& layout) {
  Fields fields{{"quantization", std::string(describe(layout.format))},
                {"codes", std::string(names_of(layout.codes).name)},
                {"scales", std::string(names_of(layout.scales).name)},
                {"zeros", std::string(names_of(layout.zeros).name)},
                {"global_scales", layout.globals_divide ? "divide" : "multiply"}};
  for (const Count& count : kCounts) {
    const i32 value = layout.*count.field;
    fields[count.key] = count.is_block && value == kWhole ? kAll : std::to_string(value);
  }
  return fields;
}

Layout layout_from(const Fields& given, const char* where) {
  const Reader fields(given, where);
  const auto format = static_cast<Format>(fields.choice("quantization", kFormatNames));
  Layout layout = read_types(fields, format);
  layout.globals_divide =
      fields.choice("global_scales", std::to_array<std::string_view>({"multiply", "divide"})) == 1;
  for (const Count& count : kCounts) layout.*count.field = fields.count(count);
  if ((layout.global_rows > 0) != (format == Format::nvfp4))
    fields.refuse("global_rows",
                  format == Format::nvfp4 ? "1 or more for nvfp4" : "0 unless the format is nvfp4");
  if (layout.group_rows > 0 && format != Format::int4 && format != Format::int8)
    fields.refuse("group_rows", "0 unless the format is int4 or int8");
  return layout;
}

std::string text_of(const KeptLayout& kept) {
  const Fields usual = usual_fields();
  std::string text = "arrays=" + std::string(kArraysNames[kept.in_order ? 2 : kept.packed ? 1 : 0]);
  for (const auto& [key, value] : fields_of(kept.layout)) {
    if (const auto found = usual.find(key); found == usual.end() || found->second != value)
      text.append(" ").append(key).append("=").append(value);
  }
  return text;
}

KeptLayout parse_layout(std::string_view text) {
  Fields fields = usual_fields();
  try {
    for (std::string_view rest = text; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find(' '));
      const size_t equals = word.find('=');
      if (equals == std::string_view::npos)
        fail(MOIETY_BAD_VALUE, "is not a list of key=value; expected one");
      fields.insert_or_assign(std::string(word.substr(0, equals)), word.substr(equals + 1));
      rest.remove_prefix(lesser(word.size() + 1, rest.size()));
    }
    const Layout layout = layout_from(fields, "");
    const size_t arrays = Reader(fields, "").choice("arrays", kArraysNames);
    const KeptLayout kept{layout, arrays >= 1, arrays == 2};
    if (fields.size() != kCounts.size() + kOtherFields)
      fail(MOIETY_BAD_VALUE, "has an unknown key; expected none");
    if (kept.in_order && !kept.form().in_order)
      fail(MOIETY_BAD_VALUE, "says that such weights are packed in order; expected other arrays");
    if (kept.packed && !kept.form().is_packed())
      fail(MOIETY_BAD_VALUE, "says that such weights are packed; expected plain arrays");
    return kept;
  } catch (const Failure& failure) {
    fail(failure.status(), "the layout '", excerpt(text), "' ", failure.what());
  }
}

}  // namespace moiety::formats
