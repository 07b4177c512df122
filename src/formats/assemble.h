// New weights from parts of others, with every value unchanged. Where a cut or a joint falls inside a block,
// the scales are repeated over smaller blocks. Both stay on the device, and leave their work queued.
#pragma once

#include <span>

#include "src/formats/quantized.h"

namespace moiety::formats {

// Indices must be in range.
struct Selection {
  std::span<const i64> experts, rows;
  i32 first_column, columns;
};

Quantized select(const Quantized& whole, const Selection& selection, const Context& context);

// Along the experts if `axis` is 0, and along the rows if it is 1. There is at least one part.
Quantized concatenate(std::span<const Quantized> parts, int axis, const Context& context);

}  // namespace moiety::formats
