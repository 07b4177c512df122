#pragma once

#include "src/backend/backend.h"

namespace moiety::cpu {

const Backend& backend();

}  // namespace moiety::cpu
