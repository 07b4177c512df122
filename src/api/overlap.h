// Whether tensors share memory. The answers are exact, so slices of one buffer may interleave.
#pragma once

#include <cstdint>

#include "src/api/tensor.h"

namespace moiety::api {

inline intptr_t begin_of(const Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.data) + tensor.first_byte;
}
inline intptr_t end_of(const Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.data) + tensor.end_byte;
}

// Whether two elements have the same address.
bool overlaps_itself(const Tensor& tensor);

// Strides so tangled that a long search cannot tell count as an overlap.
bool overlap(const Tensor& a, const Tensor& b);

}  // namespace moiety::api
