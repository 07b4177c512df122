// An open file or folder. What is learnt of it stays true, whatever its path comes to name.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace moiety {

inline std::error_code last_system_error() { return {errno != 0 ? errno : EIO, std::generic_category()}; }

class Descriptor {
 public:
  // Takes the result of `open`, which may have failed.
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

  // All zeros if it is not open.
  struct stat status() const {
    struct stat status {};
    fstat(number_, &status);
    return status;
  }

  // Nobody can write it but this process's user and root, who can write its code too. An access control list
  // that lets others write shows in the group's bits.
  bool is_trusted() const {
    const struct stat found = status();
    return found.st_mode != 0 && (found.st_uid == geteuid() || found.st_uid == 0) &&
           (found.st_mode & (S_IWGRP | S_IWOTH)) == 0;
  }

 private:
  int number_;
};

}  // namespace moiety
