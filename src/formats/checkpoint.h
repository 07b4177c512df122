// Quantized weights from the tensors of other libraries' checkpoints, with every value unchanged.
#pragma once

#include "src/formats/mover.h"
#include "src/formats/source.h"

namespace moiety::formats {

enum class Symmetry : u8 { unknown, symmetric, asymmetric };

// moiety_checkpoint, read.
struct Checkpoint {
  Mover& mover;  // at the place of the tensors
  Source weights, scales, zeros, groups, global_scale, shape;
  bool global_divides;
  i32 bits, block_rows, block_columns;  // 0 where the caller leaves them to the shapes
  Symmetry symmetry;
  bool act_order, in_place;
};

// Each gives weights at the mover's place, and leaves their filling queued.
Quantized from_fp8(const Checkpoint& given);
Quantized from_gptq(const Checkpoint& given, int version);
Quantized from_awq(const Checkpoint& given);
Quantized from_compressed_tensors(const Checkpoint& given);
Quantized from_mxfp4(const Checkpoint& given);
Quantized from_nvfp4(const Checkpoint& given);
Quantized from_integers(const Checkpoint& given);

}  // namespace moiety::formats
