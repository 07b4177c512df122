// Does with quantized weights all that a program may, and checks that every value survives.
#pragma once

#include "moiety/quantized.h"
#include "tests/fuzz/support/draw.h"

namespace moiety::fuzz {

// Dequantizes, saves, packs, cuts, joins and multiplies them, then destroys them.
void use_weights(moiety_quantized* weights, Draw& draw);

}  // namespace moiety::fuzz
