#pragma once

#include <string>

#include "kernels/common/base.h"
#include "src/support/error.h"

namespace moiety::ops {

// The CPU, or a GPU by its index.
enum class Device : i32 { cpu = -1, first_gpu };

inline std::string describe(Device device) {
  return device == Device::cpu ? "cpu" : concat("cuda:", static_cast<i32>(device));
}

}  // namespace moiety::ops
