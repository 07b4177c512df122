#include "src/cuda/disk_cache.h"

#include <unistd.h>

#include "src/support/files.h"
#include "src/support/log.h"

namespace moiety::cuda {
namespace {

namespace fs = std::filesystem;

// An entry is: this line, the key, a zero byte, the image's checksum, and the image.
constexpr std::string_view kFormat = "moiety kernel, format 1\n";
constexpr const char* kExtension = ".kernel";
// Far more than any kernel. A longer file is damaged, and reading it all could exhaust the memory.
constexpr size_t kMostBytes = size_t{64} << 20;

std::string header_of(const std::string& key) { return std::string(kFormat) + key + '\0'; }

bool can_make_files_in(const fs::path& folder) {
  std::error_code error;
  fs::path nearest = fs::absolute(folder, error);
  while (nearest.has_relative_path() && !fs::exists(nearest, error)) nearest = nearest.parent_path();
  return fs::is_directory(nearest, error) && access(nearest.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

fs::path default_cache_folder() {
  if (fs::path named = environment("MOIETY_CACHE_DIR"); !named.empty()) return named;
  if (const fs::path caches = environment("XDG_CACHE_HOME"); !caches.empty()) return caches / "moiety";
  const fs::path home = environment("HOME");
  return home.empty() ? home : home / ".cache" / "moiety";
}

// Two keys that collide just evict each other.
fs::path DiskCache::path_of(const std::string& key) const { return folder_ / (checksum(key) + kExtension); }

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::error_code ignored;
  const std::string entry = read_file(path_of(key), ignored, kMostBytes);
  const std::string header = header_of(key);
  if (!entry.starts_with(header) || entry.size() < header.size() + kChecksumDigits) return std::nullopt;
  std::string image = entry.substr(header.size() + kChecksumDigits);
  if (entry.compare(header.size(), kChecksumDigits, checksum(image)) != 0) return std::nullopt;
  return image;
}

void DiskCache::write(const std::string& key, const std::string& image) const {
  if (folder_.empty()) return;
  const std::error_code error = replace_file(path_of(key), header_of(key) + checksum(image) + image);
  if (error && !warned_.test_and_set()) {
    warn("cannot write the kernel cache in ", folder_, " (", error.message(),
         "), so every process will compile. Set MOIETY_CACHE_DIR to a writable folder.");
  }
}

DiskCache::Survey DiskCache::survey() const {
  if (folder_.empty()) return {};
  Survey survey{.writable = can_make_files_in(folder_)};
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; !error && file != end; file.increment(error)) {
    std::error_code gone;
    const size_t bytes = file->file_size(gone);
    if (gone || file->path().extension() != kExtension) continue;
    ++survey.entries;
    survey.bytes += bytes;
  }
  return survey;
}

}  // namespace moiety::cuda
