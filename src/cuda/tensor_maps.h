#pragma once

#include "src/plan/tensor_layout.h"

namespace moiety::cuda {

// The device must be current.
void encode(TensorMap& map, const tma::Layout& layout);

}  // namespace moiety::cuda
