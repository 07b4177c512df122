// What a measurement is valid for.
#pragma once

#include <string>
#include <string_view>

#include "src/tune/problem.h"

namespace moiety::tune {

// The least of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that holds `rows`.
i32 bucket_of(i32 rows);

// Words of the form name=value. `sources` is the digest of the kernels' text.
std::string key_of(const Problem& problem, const DeviceProfile& device, std::string_view sources);

// The start of a key, which it shares with the same problem's key in every other release.
std::string_view without_sources(std::string_view key);

}  // namespace moiety::tune
