#include "src/cuda/bundle.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>

#include "src/cuda/embedded.h"
#include "src/support/error.h"
#include "src/support/files.h"

namespace moiety::cuda {
namespace {

constexpr std::string_view kAnyFormat = "moiety bundle, format ";
constexpr std::string_view kFormat = "moiety bundle, format 1\n";
constexpr size_t kTrailerBytes = kChecksumDigits + 1;
constexpr std::string BundleEntry::*kFields[] = {&BundleEntry::sources, &BundleEntry::kernel,
                                                 &BundleEntry::compiler, &BundleEntry::image};

// Takes one field off the front of `rest`.
std::optional<std::string_view> take_field(std::string_view& rest) {
  size_t length = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), length);
  rest.remove_prefix(end - rest.data());
  if (error != std::errc() || rest.size() < 2 || length > rest.size() - 2) return std::nullopt;
  if (rest[0] != '\n' || rest[length + 1] != '\n') return std::nullopt;
  const std::string_view field = rest.substr(1, length);
  rest.remove_prefix(length + 2);
  return field;
}

// Its major number decides which drivers are given the image, and warnings quote it.
bool is_version(std::string_view text) {
  constexpr size_t kLongest = 9;
  return text.size() <= kLongest && text.find_first_not_of("0123456789.") == std::string_view::npos &&
         !text.empty() && text.front() != '.';
}

std::optional<std::vector<BundleEntry>> parse(std::string_view file) {
  if (file.size() < kFormat.size() + kTrailerBytes) return std::nullopt;
  std::string_view rest = file.substr(0, file.size() - kTrailerBytes);
  if (!file.ends_with(checksum(rest) + '\n')) return std::nullopt;

  std::vector<BundleEntry> entries;
  for (rest.remove_prefix(kFormat.size()); !rest.empty();) {
    BundleEntry& entry = entries.emplace_back();
    for (const auto member : kFields) {
      const std::optional<std::string_view> field = take_field(rest);
      if (!field) return std::nullopt;
      entry.*member = *field;
    }
    if (!is_version(entry.compiler)) return std::nullopt;
  }
  return entries;
}

std::vector<BundleEntry> read_entries(const std::filesystem::path& path, Descriptor& opened) {
  std::error_code error;
  opened = open_descriptor(path, error);
  // A path that names a model's weights by mistake must not have them read.
  std::string file = error ? "" : read_file(opened, error, kFormat.size());
  if (file == kFormat) file = read_file(opened, error);
  if (error) fail(MOIETY_BAD_VALUE, "the bundle ", path, " cannot be read (", error.message(), ")");
  if (!file.starts_with(kAnyFormat)) {
    fail(MOIETY_BAD_VALUE, path, " is not a bundle; expected a file written by `moiety warm`");
  }
  if (file.size() >= kFormat.size() && !file.starts_with(kFormat)) {
    fail(MOIETY_BAD_VALUE, "the bundle ", path, " is in a format that Moiety ", moiety_version(),
         " does not know; expected format 1");
  }
  if (auto entries = parse(file)) return *std::move(entries);
  fail(MOIETY_BAD_VALUE, "the bundle ", path,
       " is truncated or damaged; delete it and run `moiety warm` again");
}

}  // namespace

bool BundleEntry::stale() const { return sources != embedded_digest(); }

std::string kernel_key(const KernelSource& source, const Target& target) {
  return concat(target.name(), '\n', source.path, '\n', source.configuration);
}

std::vector<BundleEntry> read_bundle(const std::filesystem::path& path) {
  Descriptor file;
  std::vector<BundleEntry> entries = read_entries(path, file);
  if ((file.status().st_mode & S_IWOTH) != 0 && !std::ranges::all_of(entries, &BundleEntry::stale)) {
    fail(MOIETY_BAD_VALUE, "any user can write the bundle ", path,
         ", which is code that the GPU runs; if you trust it as it is, run `chmod o-w` on it");
  }
  return entries;
}

std::vector<BundleEntry> entries_so_far(const std::filesystem::path& path) {
  // An empty file is what a caller has who asked the system for a temporary one.
  if (std::error_code missing; std::filesystem::file_size(expanded(path), missing) == 0 || missing) return {};
  Descriptor file;
  std::vector<BundleEntry> entries = read_entries(path, file);
  std::erase_if(entries, std::mem_fn(&BundleEntry::stale));
  if (!entries.empty() && !file.is_trusted()) {
    fail(MOIETY_BAD_VALUE, "other users could have written the bundle ", path,
         ", so it is not extended; name a new file, or a copy that only you can write");
  }
  return entries;
}

void write_bundle(const std::filesystem::path& path, const std::vector<BundleEntry>& entries) {
  std::string file(kFormat);
  for (const BundleEntry& entry : entries) {
    for (const auto member : kFields) file += concat((entry.*member).size(), '\n', entry.*member, '\n');
  }
  file += checksum(file) + '\n';
  if (const std::error_code error = replace_file(resolved(path), file, Contents::code)) {
    fail(MOIETY_BAD_VALUE, "the bundle ", path, " cannot be written (", error.message(), ")");
  }
}

}  // namespace moiety::cuda
