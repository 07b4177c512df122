// What a kernel knows of its adapter.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/device/either.cuh"

namespace moiety::lora {

struct NoLora {};

// A GEMM's second argument. With no adapter it is empty, and leaves no trace in the kernel.
using Argument = Either<kSpec.lora.present(), LoraParams, NoLora>;

// An index into kSpec, even that of an unrolled loop, would have the kernel read it from memory, and branch
// on the type at every element.
MOIETY_DEVICE constexpr DType factor_type(int part) {
  constexpr DType kFirst = kSpec.lora.factors[0], kSecond = kSpec.lora.factors[1];
  return part == 0 ? kFirst : kSecond;
}
MOIETY_DEVICE constexpr bool has_part(int part) { return factor_type(part) != DType::none; }

}  // namespace moiety::lora
