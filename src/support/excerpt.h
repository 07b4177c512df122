// Quoting what a file holds, which may be any bytes and any number of them.
#pragma once

#include <string>
#include <string_view>

namespace moiety {

// Short, and printable ASCII. Text that is both stays as it is.
inline std::string excerpt(std::string_view bytes) {
  constexpr size_t kLongest = 80;
  std::string text(bytes.substr(0, kLongest));
  for (char& character : text) {
    if (character < ' ' || character > '~') character = '?';
  }
  return bytes.size() > kLongest ? text + "..." : text;
}

}  // namespace moiety
