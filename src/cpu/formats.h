#pragma once

#include "src/backend/format_backend.h"

namespace moiety::cpu {

const FormatBackend& formats();

void dequantize_weights(const dequantize::Params& p);

}  // namespace moiety::cpu
