// From a call's arguments to its projections. Every operation gets them here.
#pragma once

#include "python/binding/call.h"

namespace moiety::python {

enum class Role : uint8_t { only, up, down, shared_up, shared_down };

// It lives as long as `call`. A shared expert's is null if there is none.
const moiety_projection* projection(Call& call, Role role);

}  // namespace moiety::python
