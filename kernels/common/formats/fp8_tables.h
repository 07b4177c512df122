// The tables in shared memory through which FP4 codes become FP8; see kernels/device/decode_fp8.cuh.
#pragma once

#include "kernels/common/formats/weight_form.h"

namespace moiety::packed {

constexpr int kFp8EntryBytes = 8;  // an e4m3 for each magnitude of FP4
constexpr int kFp8TableBytes = 256 * kFp8EntryBytes;

MOIETY_INLINE constexpr int fp8_tables(Unit unit) {
  const Fp8Decoding decoding = fp8_decoding(unit);
  return decoding == Fp8Decoding::nvfp4 ? 2 : decoding == Fp8Decoding::mxfp4 ? 1 : 0;
}

}  // namespace moiety::packed
