#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <thread>

#include "src/support/files.h"

namespace moiety {

// Keeps other processes from replacing a file between our reading and our replacing it. Where there are no
// locks, or one is held too long, we go on: at worst an entry is lost and has to be made again.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& file) {
    const std::filesystem::path folder = resolved(file).parent_path();
    std::error_code ignored;  // if this fails, so does the writing
    std::filesystem::create_directories(folder, ignored);
    descriptor_ = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
    constexpr int kPatienceMilliseconds = 2000;
    for (int waited = 0; waited < kPatienceMilliseconds; ++waited) {
      if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  ~FolderLock() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  int descriptor_;
};

}  // namespace moiety
