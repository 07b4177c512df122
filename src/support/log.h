// Messages that are no failure: one line each on stderr. MOIETY_LOG is quiet, warning (the default) or debug.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <string>

#include "src/support/environment.h"
#include "src/support/error.h"

namespace moiety {

enum class LogLevel : std::uint8_t { quiet, warning, debug };

// One write, so that the lines of different threads do not mix.
inline void log_line(std::string line) {
  std::ranges::replace(line, '\n', ' ');
  line += '\n';
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

inline LogLevel log_level() {
  const std::string name = environment("MOIETY_LOG");
  if (name == "quiet") return LogLevel::quiet;
  if (name == "debug") return LogLevel::debug;
  if (static std::atomic_flag warned; !name.empty() && name != "warning" && !warned.test_and_set())
    log_line(concat("moiety: warning: MOIETY_LOG is '", name, "'; expected quiet, warning or debug"));
  return LogLevel::warning;
}

template <class... Parts>
void warn(const Parts&... parts) {
  if (log_level() >= LogLevel::warning) log_line(concat("moiety: warning: ", parts...));
}

template <class... Parts>
void debug(const Parts&... parts) {
  if (log_level() >= LogLevel::debug) log_line(concat("moiety: debug: ", parts...));
}

}  // namespace moiety
