#include "src/formats/file.h"

#include <algorithm>
#include <charconv>

#include "src/formats/safetensors.h"
#include "src/support/excerpt.h"
#include "src/support/files.h"
#include "src/support/join.h"

namespace moiety::formats {
namespace {

using enum DType;
using safetensors::Entry;
using safetensors::Header;

constexpr const char* kVersionKey = "moiety_weights";
constexpr const char* kVersion = "1";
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

Entry entry_of(const Layout& layout, const Grid& array) {
  return {std::string(names_of(array.type).stored), {layout.experts, array.rows, array.columns}};
}

std::string text_of(const Entry& entry) {
  const std::string shape = join(entry.shape, [](i64 extent) { return std::to_string(extent); });
  return concat(excerpt(entry.dtype), " [", excerpt(shape), "]");
}

class Metadata {
 public:
  explicit Metadata(const Header& header) : values_(header.metadata) {}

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
    fail(MOIETY_BAD_VALUE, "has ", key, " '", excerpt(text(key)), "' in its metadata; expected ", expected);
  }

 private:
  const std::string& text(const char* key) const {
    const auto found = values_.find(key);
    if (found == values_.end()) fail(MOIETY_BAD_VALUE, "has no ", key, " in its metadata; expected one");
    return found->second;
  }

  const std::map<std::string, std::string>& values_;
};

// Each format has only some of the types.
Layout read_types(const Metadata& metadata, Format format) {
  const auto with = [&](std::initializer_list<DType> codes, std::initializer_list<DType> scales,
                        std::initializer_list<DType> zeros = {none}) {
    return Layout{.format = format,
                  .codes = metadata.type("codes", codes),
                  .scales = metadata.type("scales", scales),
                  .zeros = metadata.type("zeros", zeros)};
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

Layout read_layout(const Header& header) {
  const auto version = header.metadata.find(kVersionKey);
  if (version == header.metadata.end())
    fail(MOIETY_BAD_VALUE, "has no ", kVersionKey, " in its metadata; expected a file that `save` wrote");
  if (version->second != kVersion) {
    fail(MOIETY_BAD_VALUE, "has format version ", excerpt(version->second), "; expected ", kVersion,
         ", the newest that this release of Moiety reads");
  }
  const Metadata metadata(header);
  const auto format = static_cast<Format>(metadata.choice("quantization", kFormatNames));
  Layout layout = read_types(metadata, format);
  layout.globals_divide =
      metadata.choice("global_scales", std::to_array<std::string_view>({"multiply", "divide"})) == 1;
  for (const Count& count : kCounts) layout.*count.field = metadata.count(count);
  if ((layout.global_rows > 0) != (format == Format::nvfp4))
    metadata.refuse("global_rows",
                    format == Format::nvfp4 ? "1 or more for nvfp4" : "0 unless the format is nvfp4");
  if (layout.group_rows > 0 && format != Format::int4 && format != Format::int8)
    metadata.refuse("group_rows", "0 unless the format is int4 or int8");
  return layout;
}

// Every tensor is checked before any memory is taken for it.
std::vector<i64> find_arrays(const Header& header, const Layout& layout, i64 data_bytes) {
  const Quantized::Arrays arrays = Quantized::arrays_of(layout);
  std::vector<i64> starts(arrays.size());
  for (size_t index = 0; index < arrays.size(); ++index) {
    const std::string name(Quantized::kArrayNames[index]);
    if (!arrays[index].present()) {
      if (!header.tensors.contains(name)) continue;
      fail(MOIETY_BAD_VALUE, "has a tensor '", name, "'; expected none, as its metadata says");
    }
    const Entry expected = entry_of(layout, arrays[index]);
    const auto found = header.tensors.find(name);
    if (found == header.tensors.end())
      fail(MOIETY_BAD_VALUE, "has no tensor '", name, "'; expected ", text_of(expected));
    const Entry& entry = found->second;
    const auto bytes = static_cast<i64>(Quantized::bytes_of(layout, arrays[index]));
    if (entry.dtype != expected.dtype || entry.shape != expected.shape || entry.end - entry.begin != bytes) {
      fail(MOIETY_BAD_VALUE, "has a tensor '", name, "' of ", text_of(entry), " in ", entry.end - entry.begin,
           " bytes; expected ", text_of(expected), " in ", bytes);
    }
    if (entry.end > data_bytes) {
      fail(MOIETY_BAD_VALUE, "is cut short: it has ", greater<i64>(data_bytes - entry.begin, 0),
           " bytes of the tensor '", name, "'; expected ", bytes);
    }
    for (const auto& [other_name, other] : header.tensors) {
      if (other_name != name && greater(entry.begin, other.begin) < lesser(entry.end, other.end))
        fail(MOIETY_BAD_VALUE, "has tensors '", name, "' and '", excerpt(other_name),
             "' that overlap; expected bytes for each");
    }
    starts[index] = entry.begin;
  }
  return starts;
}

// Kernels use them as indices.
void require_groups_in_range(const Quantized& weights) {
  const Grid array = weights.scales().groups;
  const size_t count = Quantized::bytes_of(weights.layout(), array) / sizeof(i32);
  for (const i32 group : std::span(static_cast<const i32*>(array.data), count)) {
    if (group < 0 || group >= weights.layout().groups) {
      fail(MOIETY_BAD_VALUE, "has ", group, " in its tensor 'groups'; expected 0 to ",
           weights.layout().groups - 1);
    }
  }
}

Quantized read(std::ifstream& file) {
  const i64 file_bytes = file.seekg(0, std::ios::end).tellg();
  const Header header = safetensors::read_header(file.seekg(0), file_bytes);
  const i64 data_start = file.tellg();
  const Layout layout = read_layout(header);
  const std::vector<i64> starts = find_arrays(header, layout, file_bytes - data_start);
  const Quantized weights(layout, host());
  for (size_t index = 0; index < starts.size(); ++index) {
    const Grid& array = weights.arrays()[index];
    const auto bytes = static_cast<i64>(Quantized::bytes_of(layout, array));
    if (!file.seekg(data_start + starts[index]).read(static_cast<char*>(array.data), bytes))
      fail(MOIETY_BAD_VALUE, "could not be read, in its tensor '", Quantized::kArrayNames[index], "'");
  }
  require_groups_in_range(weights);
  return weights;
}

}  // namespace

void save(const Quantized& weights, const std::filesystem::path& path) {
  const Quantized on_host = weights.to(host());
  const Layout& layout = on_host.layout();
  Header header{{{kVersionKey, kVersion},
                 {"quantization", std::string(describe(layout.format))},
                 {"codes", std::string(names_of(layout.codes).name)},
                 {"scales", std::string(names_of(layout.scales).name)},
                 {"zeros", std::string(names_of(layout.zeros).name)},
                 {"global_scales", layout.globals_divide ? "divide" : "multiply"}}};
  for (const Count& count : kCounts) {
    const i32 value = layout.*count.field;
    header.metadata[count.key] = count.is_block && value == kWhole ? kAll : std::to_string(value);
  }

  std::vector<std::string_view> pieces(1);
  i64 end = 0;
  for (const int element_bytes : {4, 2, 1}) {  // the widest first, which keeps each aligned
    for (size_t index = 0; index < on_host.arrays().size(); ++index) {
      const Grid& array = on_host.arrays()[index];
      if (bytes_of(array.type) != element_bytes) continue;
      pieces.emplace_back(static_cast<const char*>(array.data), Quantized::bytes_of(layout, array));
      Entry& entry = header.tensors[std::string(Quantized::kArrayNames[index])] = entry_of(layout, array);
      entry.begin = end;
      entry.end = end += std::ssize(pieces.back());
    }
  }
  const std::string head = safetensors::encode(header);
  pieces[0] = head;
  if (const std::error_code error = replace_file(resolved(path), pieces))
    fail(MOIETY_FAILED, "cannot write ", path, ": ", error.message());
}

Quantized load(const std::filesystem::path& path) {
  std::error_code error;
  std::ifstream file = open_file(path, error);
  if (error) fail(MOIETY_BAD_VALUE, "cannot read ", path, ": ", error.message());
  try {
    return read(file);
  } catch (const Failure& failure) {
    fail(failure.status(), path, " ", failure.what());
  }
}

}  // namespace moiety::formats
