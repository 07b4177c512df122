// Compiled kernels on disk, one file each. Any number of processes may share a folder, with no locks.
//
// An entry is code that the GPU runs. So it is used only if both it and its folder are
// Descriptor::is_trusted. Inside a cache folder that is not, such as /tmp, each user has a private one.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <string>

namespace moiety::cuda {

// MOIETY_CACHE_DIR, or else "moiety" in the user's cache folder. Empty if the user has none.
std::filesystem::path default_cache_folder();

class DiskCache {
 public:
  // With an empty path nothing is kept.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // An entry that is missing, damaged, not trusted, of another format or for another key is a miss.
  std::optional<std::string> read(const std::string& key) const;
  // Readers see the whole entry or none of it. A failure costs one warning, and the entry.
  void write(const std::string& key, const std::string& image) const;

  struct Survey {
    size_t entries = 0, bytes = 0;
    bool writable = false;
  };
  // It leaves nothing behind, not even the folder.
  Survey survey() const;

 private:
  std::filesystem::path folder_;
  mutable std::atomic_flag warned_, warned_of_others_;
};

}  // namespace moiety::cuda
