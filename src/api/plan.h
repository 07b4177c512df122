// The C ABI's handle of a plan.
#pragma once

#include <memory>
#include <optional>

#include "src/backend/profile_backend.h"
#include "src/ops/core/plan.h"

struct moiety_plan {
  std::unique_ptr<const moiety::ops::ProfileBackend> profile;  // of a plan for a card that is not there
  std::shared_ptr<const moiety::ops::Plan> shared;
  std::optional<moiety::i64> tokens;  // of a layer's call, whose plan may be for more
};
