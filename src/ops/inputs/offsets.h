// Checking a call's offsets, which takes a wait on a GPU.
#pragma once

#include <span>
#include <vector>

#include "src/backend/backend.h"
#include "src/ops/core/problem.h"

namespace moiety::ops {

// The CPU always checks, and a GPU if MOIETY_CHECK is 1. Returns the offsets if it has checked them.
std::vector<i64> check_offsets(const Backend& backend, Device device, const IndexVector& offsets, i32 groups,
                               i32 rows, Stream stream);

// Flat block scales must be long enough for the groups that end at `ends`.
void check_flat_scales(const char* name, const InputScales& scales, bool columnwise, i32 columns,
                       std::span<const i64> ends);

}  // namespace moiety::ops
