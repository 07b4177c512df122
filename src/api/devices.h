// From a device to its back end.
#pragma once

#include <optional>
#include <string_view>

#include "src/backend/backend.h"
#include "src/ops/core/problem.h"

namespace moiety::api {

// None if `name` is not of a device of this machine.
std::optional<ops::Device> parse_device(std::string_view name);

const Backend& backend_of(ops::Device device);

}  // namespace moiety::api
