#pragma once

#include "kernels/common/steps/moe.h"
#include "kernels/ptx/cache.cuh"

namespace moiety {

// A layer can do nothing until its ids arrive, and from memory they take a microsecond. This is only a hint,
// so it may come before the wait for the kernel that writes them.
MOIETY_DEVICE void prefetch_slot(const Slots& slots, u32 slot) {
  const IndexMatrix& ids = slots.ids;
  if (slot >= static_cast<u32>(slots.tokens * slots.top_k) || ids.data == nullptr) return;
  const i64 index = slot / slots.top_k * ids.row_stride + slot % slots.top_k * ids.column_stride;
  ptx::prefetch_line(static_cast<const char*>(ids.data) + index * (ids.type == DType::int64 ? 8 : 4));
}

}  // namespace moiety
