// The checks of the backward GEMMs.
#pragma once

#include "moiety/training.h"
#include "src/api/check.h"
#include "src/ops/grouped/grouped_dglu.h"
#include "src/ops/grouped/grouped_wgrad.h"

namespace moiety::api {

Call<ops::GroupedDglu> check(const moiety_grouped_dglu_args& args, Phase phase);
Call<ops::GroupedWgrad> check(const moiety_grouped_wgrad_args& args, Phase phase);

}  // namespace moiety::api
