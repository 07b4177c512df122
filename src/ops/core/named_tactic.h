#pragma once

#include <string_view>

#include "src/support/error.h"

namespace moiety::ops {

// Makes a step of an operation that has several tactics to name, so that a refusal must say which.
template <class Make>
auto with_tactic(const char* argument, std::string_view tactic, const Make& make) {
  try {
    return make(tactic);
  } catch (const Failure& failure) {
    if (tactic.empty() || failure.status() != MOIETY_BAD_VALUE) throw;
    fail(MOIETY_BAD_VALUE, argument, ": ", failure.what());
  }
}

}  // namespace moiety::ops
