// x as a batch-invariant GEMM reads it. One row of an unaligned batch may be aligned, and would then take
// another family. So an unaligned x is copied first.
#pragma once

#include "src/backend/backend.h"
#include "src/ops/core/shapes.h"
#include "src/ops/core/workspace.h"

namespace moiety::ops {

struct AlignedInput {
  DType type;
  i32 columns;
  const Step<SpreadParams>* copy = nullptr;

  static bool needs_copy(Storage storage, bool batch_invariant) {
    return batch_invariant && storage != Storage::row_major;
  }

  i64 stride() const { return padded_stride(type, columns, kVectorBytes); }
  size_t bytes(i32 tokens) const { return static_cast<size_t>(tokens) * stride() * bytes_of(type); }
  SpreadProblem problem(i32 tokens, int max_sms) const { return {{type, false}, tokens, max_sms}; }

  // `room` has `bytes(tokens)`.
  Matrix of(const Matrix& x, i32 tokens, std::byte* room, Stream stream) const {
    if (copy == nullptr) return x;
    const Matrix aligned{room, stride(), 1};
    copy->run({.x = x, .out = aligned, .tokens = tokens, .top_k = 1, .columns = columns}, stream);
    return aligned;
  }
};

}  // namespace moiety::ops
