#include "src/formats/file.h"

#include <sstream>

#include "src/formats/act_order.h"
#include "src/formats/arrange.h"
#include "src/formats/fields.h"
#include "src/formats/safetensors.h"
#include "src/support/excerpt.h"
#include "src/support/files.h"
#include "src/support/join.h"

namespace moiety::formats {
namespace {

using safetensors::Entry;
using safetensors::Header;

constexpr const char* kVersionKey = "moiety_weights";
constexpr const char* kVersion = "1";

Entry entry_of(const Layout& layout, const Grid& array) {
  return {std::string(stored_name(array.type)), {layout.experts, array.rows, array.columns}};
}

std::string text_of(const Entry& entry) {
  const std::string shape = join(entry.shape, [](i64 extent) { return std::to_string(extent); });
  return concat(excerpt(entry.dtype), " [", excerpt(shape), "]");
}

Layout read_layout(const Header& header) {
  const auto version = header.metadata.find(kVersionKey);
  if (version == header.metadata.end())
    fail(MOIETY_BAD_VALUE, "has no ", kVersionKey, " in its metadata; expected a file that `save` wrote");
  if (version->second != kVersion) {
    fail(MOIETY_BAD_VALUE, "has format version ", excerpt(version->second), "; expected ", kVersion,
         ", the newest that this release of Moiety reads");
  }
  return layout_from(header.metadata, " in its metadata");
}

// Every tensor is checked before any memory is taken for it.
std::vector<i64> find_arrays(const Header& header, const Layout& layout, i64 data_bytes) {
  const Arrays arrays = arrays_of(layout);
  std::vector<i64> starts(kPlainParts);
  for (size_t index = 0; index < kPlainParts; ++index) {
    const std::string name(kPartNames[index]);
    if (!arrays[index].present()) {
      if (!header.tensors.contains(name)) continue;
      fail(MOIETY_BAD_VALUE, "has a tensor '", name, "'; expected none, as its metadata says");
    }
    const Entry expected = entry_of(layout, arrays[index]);
    const auto found = header.tensors.find(name);
    if (found == header.tensors.end())
      fail(MOIETY_BAD_VALUE, "has no tensor '", name, "'; expected ", text_of(expected));
    const Entry& entry = found->second;
    const auto bytes = static_cast<i64>(bytes_of(layout, arrays[index]));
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

void require_groups_in_range(const Quantized& weights) {
  const Grid array = weights.scales().groups;
  const size_t count = bytes_of(weights.layout(), array) / sizeof(i32);
  for (const i32 group : std::span(static_cast<const i32*>(array.data), count)) {
    if (group < 0 || group >= weights.layout().groups) {
      fail(MOIETY_BAD_VALUE, "has ", group, " in its tensor 'groups'; expected 0 to ",
           weights.layout().groups - 1);
    }
  }
}

Quantized read(std::istream& file, const Context& context) {
  const i64 file_bytes = file.seekg(0, std::ios::end).tellg();
  const Header header = safetensors::read_header(file.seekg(0), file_bytes);
  const i64 data_start = file.tellg();
  const Layout layout = read_layout(header);
  const std::vector<i64> starts = find_arrays(header, layout, file_bytes - data_start);
  const Quantized weights(layout, host(), context);
  for (size_t index = 0; index < starts.size(); ++index) {
    const Grid& array = weights.arrays()[index];
    const auto bytes = static_cast<i64>(bytes_of(layout, array));
    if (!file.seekg(data_start + starts[index]).read(static_cast<char*>(array.data), bytes))
      fail(MOIETY_BAD_VALUE, "could not be read, in its tensor '", kPartNames[index], "'");
  }
  require_groups_in_range(weights);
  return with_groups_examined(weights, context);
}

}  // namespace

void save(const Quantized& weights, const std::filesystem::path& path) {
  const Quantized on_host = moved(weights, host());
  const Layout& layout = on_host.layout();
  Header header{fields_of(layout)};
  header.metadata.emplace(kVersionKey, kVersion);

  std::vector<std::string_view> pieces(1);
  i64 end = 0;
  for (const int element_bytes : {4, 2, 1}) {  // the widest first, which keeps each aligned
    for (size_t index = 0; index < on_host.arrays().size(); ++index) {
      const Grid& array = on_host.arrays()[index];
      if (moiety::bytes_of(array.type) != element_bytes) continue;
      pieces.emplace_back(static_cast<const char*>(array.data), bytes_of(layout, array));
      Entry& entry = header.tensors[std::string(kPartNames[index])] = entry_of(layout, array);
      entry.begin = end;
      entry.end = end += std::ssize(pieces.back());
    }
  }
  const std::string head = safetensors::encode(header);
  pieces[0] = head;
  if (const std::error_code error = replace_file(resolved(path), pieces))
    fail(MOIETY_FAILED, "cannot write ", path, ": ", error.message());
}

Quantized load(const std::filesystem::path& path, const Context& context) {
  std::error_code error;
  std::ifstream file = open_file(path, error);
  if (error) fail(MOIETY_BAD_VALUE, "cannot read ", path, ": ", error.message());
  try {
    return read(file, context);
  } catch (const Failure& failure) {
    fail(failure.status(), path, " ", failure.what());
  }
}

Quantized load_bytes(std::string_view content, const Context& context) {
  std::istringstream file{std::string(content)};
  try {
    return read(file, context);
  } catch (const Failure& failure) {
    fail(failure.status(), "the saved content ", failure.what());
  }
}

}  // namespace moiety::formats
