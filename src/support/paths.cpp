#include "src/support/paths.h"

#include <pwd.h>
#include <unistd.h>

#include <array>

#include "src/support/environment.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

// With no name, this process's. Empty if there is no such user.
std::string home_of(const std::string& user) {
  if (std::string home = environment("HOME"); user.empty() && !home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> text{};
  user.empty() ? getpwuid_r(geteuid(), &entry, text.data(), text.size(), &found)
               : getpwnam_r(user.c_str(), &entry, text.data(), text.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

}  // namespace

fs::path expanded(const fs::path& path) {
  const std::string& text = path.native();
  if (!text.starts_with('~')) return path;
  const std::string first = text.substr(0, text.find('/'));
  const std::string home = home_of(first.substr(1));
  return home.empty() ? path : fs::path(home + text.substr(first.size()));
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(expanded(path), error), error);
  return error ? expanded(path) : real;
}

fs::path path_in_environment(const char* variable) { return expanded(environment(variable)); }

}  // namespace moiety
