// The dequantizing kernel's shared memory. The kernel and the host both read it here.
#pragma once

namespace moiety::dequantize {

// Only sorted weights take any: a block puts their columns back in order there.
constexpr int kWindowBytes = 32768;

}  // namespace moiety::dequantize
