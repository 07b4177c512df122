// A test's own folder and environment, with which it cannot disturb another.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "src/support/error.h"
#include "src/support/files.h"

namespace moiety::test {

class Sandbox : public ::testing::Test {
 protected:
  Sandbox() {
    std::string name = std::filesystem::temp_directory_path() / "moiety-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail(MOIETY_FAILED, "cannot make ", name);
    folder = std::filesystem::canonical(name);
    set("MOIETY_LOG", "warning");
    set("MOIETY_CACHE_DIR", folder / "cache");
  }

  ~Sandbox() override {
    umask(saved_umask_);
    for (const auto& [variable, value] : saved_)
      value ? setenv(variable.c_str(), value->c_str(), 1) : unsetenv(variable.c_str());
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  void set(const char* variable, const std::string& value) {
    const char* const before = std::getenv(variable);
    saved_.try_emplace(variable, before == nullptr ? std::nullopt : std::optional<std::string>(before));
    setenv(variable, value.c_str(), 1);
  }

  void hide_nvrtc() { set("MOIETY_NVRTC", folder / "no-nvrtc.so"); }

  static std::string contents(const std::filesystem::path& path) {
    std::error_code error;
    std::string bytes = read_file(path, error);
    EXPECT_FALSE(error) << path;
    return bytes;
  }

  static void overwrite(const std::filesystem::path& path, const std::string& bytes) {
    EXPECT_FALSE(replace_file(path, bytes)) << path;
  }

  std::filesystem::path folder;

 private:
  mode_t saved_umask_ = umask(S_IWGRP | S_IWOTH);
  std::map<std::string, std::optional<std::string>> saved_;
};

template <class Body>
std::string stderr_of(Body body) {
  ::testing::internal::CaptureStderr();
  body();
  return ::testing::internal::GetCapturedStderr();
}

// The message with which `body` fails.
template <class Body>
std::string failure_of(Body body, moiety_status status = MOIETY_BAD_VALUE) {
  try {
    body();
  } catch (const Failure& failure) {
    EXPECT_EQ(failure.status(), status) << failure.what();
    return failure.what();
  }
  return "accepted";
}

}  // namespace moiety::test
