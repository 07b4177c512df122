#pragma once

#include "kernels/common/steps/route.h"
#include "moiety/moiety.h"

namespace moiety::api {

// With the defaults filled in.
Router read_router(const moiety_router& given, i32 experts);

moiety_score parse_score(const char* name);

}  // namespace moiety::api
