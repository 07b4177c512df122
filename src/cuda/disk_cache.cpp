#include "src/cuda/disk_cache.h"

#include <fcntl.h>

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

// Two keys that collide just evict each other.
std::string name_of(const std::string& key) { return checksum(key) + kExtension; }

// The folder that holds a user's entries. They are opened through it, so what was checked is what is read,
// whoever renames the folder or its parents.
struct Shelf {
  fs::path path;
  Descriptor folder;

  static Shelf of(const fs::path& cache) {
    constexpr int kFlags = O_PATH | O_DIRECTORY | O_CLOEXEC;
    Descriptor whole(open(cache.c_str(), kFlags));
    if (!whole || whole.is_trusted()) return {cache, std::move(whole)};
    const std::string own = concat("user-", geteuid());
    return {cache / own, Descriptor(openat(whole.number(), own.c_str(), kFlags | O_NOFOLLOW))};
  }

  // Not open if there is no such entry, or if another user could have written it.
  Descriptor entry(const std::string& name) const {
    if (!folder.is_trusted()) return Descriptor();
    Descriptor file(openat(folder.number(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    return file.is_trusted() ? std::move(file) : Descriptor();
  }
};

// With the parents that it lacks, and with no moment at which others may write one.
std::error_code make_private_folder(const fs::path& folder) {
  const auto make = [&] { return mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST; };
  if (make()) return {};
  if (errno != ENOENT || !folder.has_relative_path()) return last_system_error();
  if (const std::error_code error = make_private_folder(folder.parent_path())) return error;
  return make() ? std::error_code() : last_system_error();
}

bool can_make_files_in(const fs::path& folder) {
  std::error_code error;
  fs::path nearest = fs::absolute(folder, error);
  while (nearest.has_relative_path() && !fs::exists(nearest, error)) nearest = nearest.parent_path();
  return fs::is_directory(nearest, error) && access(nearest.c_str(), W_OK | X_OK) == 0;
}

// Why it failed, or nothing.
std::string store(const fs::path& cache, const std::string& name, const std::string& entry) {
  std::error_code error = make_private_folder(cache);
  if (!error) error = make_private_folder(Shelf::of(cache).path);
  if (error) return error.message();
  const Shelf shelf = Shelf::of(cache);
  if (!shelf.folder.is_trusted())
    return concat(shelf.path, " is not a folder that only you or root can write");
  error = replace_file(shelf.path / name, entry, Contents::code);
  return error ? error.message() : "";
}

}  // namespace

fs::path default_cache_folder() {
  if (const fs::path named = path_in_environment("MOIETY_CACHE_DIR"); !named.empty()) return resolved(named);
  if (const fs::path caches = path_in_environment("XDG_CACHE_HOME"); !caches.empty())
    return resolved(caches / "moiety");
  const fs::path home = expanded("~");
  return home.is_absolute() ? home / ".cache" / "moiety" : fs::path();
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::error_code ignored;
  const Descriptor file = Shelf::of(folder_).entry(name_of(key));
  if (!file) {
    // Looking again tells an entry that was passed over from one that has just been written.
    if (fs::exists(folder_ / name_of(key), ignored) && !Shelf::of(folder_).entry(name_of(key)) &&
        !warned_of_others_.test_and_set()) {
      warn("kernels in ", folder_, " are compiled again, since other users could have written them or you ",
           "cannot read them. A shared cache must belong to root, and nobody else may write it.");
    }
    return std::nullopt;
  }
  const std::string entry = read_file(file, ignored, kMostBytes);
  const std::string header = header_of(key);
  if (!entry.starts_with(header) || entry.size() < header.size() + kChecksumDigits) return std::nullopt;
  std::string image = entry.substr(header.size() + kChecksumDigits);
  if (entry.compare(header.size(), kChecksumDigits, checksum(image)) != 0) return std::nullopt;
  return image;
}

void DiskCache::write(const std::string& key, const std::string& image) const {
  if (folder_.empty()) return;
  const std::string failure = store(folder_, name_of(key), header_of(key) + checksum(image) + image);
  if (!failure.empty() && !warned_.test_and_set()) {
    warn("cannot write the kernel cache in ", folder_, " (", failure,
         "), so every process will compile. Set MOIETY_CACHE_DIR to a writable folder.");
  }
}

DiskCache::Survey DiskCache::survey() const {
  if (folder_.empty()) return {};
  const Shelf shelf = Shelf::of(folder_);
  Survey survey{.writable = (!shelf.folder || shelf.folder.is_trusted()) && can_make_files_in(shelf.path)};
  std::error_code error;
  for (fs::directory_iterator file(shelf.path, error), end; !error && file != end; file.increment(error)) {
    if (file->path().extension() != kExtension) continue;
    if (const Descriptor entry = shelf.entry(file->path().filename())) {
      ++survey.entries;
      survey.bytes += entry.status().st_size;
    }
  }
  return survey;
}

}  // namespace moiety::cuda
