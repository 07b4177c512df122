// The kernels that some plans might use, found with no GPU and no compiler.
#pragma once

#include <map>
#include <string>

#include "src/cuda/backend.h"
#include "src/plan/source.h"

namespace moiety::cuda {

using Wanted = std::map<std::string, KernelSource>;  // by kernel_key

// Either is more than the planner's choice, which follows the batch, a tuning file and the card's clocks.
enum class Tactics : u8 { all, of_chosen_families };

void collect(Wanted& wanted, const DeviceProfile& profile, const Planning& planning, Tactics tactics);

}  // namespace moiety::cuda
