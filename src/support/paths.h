// Paths as people type them.
#pragma once

#include <filesystem>

namespace moiety {

// A first component of "~" or "~user" becomes that home folder, as in a shell.
std::filesystem::path expanded(const std::filesystem::path& path);

// An expanded path that a change of the working folder does not move, and that can be replaced without
// breaking a link.
std::filesystem::path resolved(const std::filesystem::path& path);

// Expanded. Empty if the variable is not set.
std::filesystem::path path_in_environment(const char* variable);

}  // namespace moiety
