// Decodes quantized rows, as kernels/common/formats/plain_rows.h defines it. The CPU's GEMMs need no other
// rewritten.
#pragma once

#include "kernels/common/formats/plain_rows.h"

namespace moiety::cpu {

// The input is narrow, and the output bfloat16.
void decode_rows(const plain_rows::Spec& spec, const plain_rows::Params& p);

}  // namespace moiety::cpu
