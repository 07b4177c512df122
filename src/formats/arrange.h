// The form in which a device keeps quantized weights. There is one for each back end, and it serves all of
// its tactics.
#pragma once

#include "src/formats/quantized.h"

namespace moiety::formats {

// It holds no address, so it also serves a card that is not there.
WeightForm form_for(const Layout& layout, TensorCores cores);

// Plain weights, in that form and in the same place. Scales beyond what the tensor cores' decoding is exact
// for leave them plain.
Quantized arranged(const Quantized& plain, TensorCores cores, Stream stream);

// The inverse, on the host.
Quantized made_plain(const Quantized& weights);

}  // namespace moiety::formats
