#pragma once

#include <dlpack/dlpack.h>

#include <bit>

#include "moiety/moiety.h"

namespace moiety::python {

// The C ABI promises that the two are laid out alike.
inline moiety_tensor from_dlpack(const DLTensor& tensor) { return std::bit_cast<moiety_tensor>(tensor); }

}  // namespace moiety::python
