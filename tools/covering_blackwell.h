// The part of the covering set that is for the families which only Blackwell has.
#pragma once

#include "src/plan/device.h"
#include "tools/covering_set.h"

namespace moiety::tools {

// Every variant and format, and every tactic with each kind of operand.
void add_blackwell(std::vector<Job>& jobs, const DeviceProfile& device);
// A sibling may lack an instruction, so it gets each kind of MMA once.
void add_sibling(std::vector<Job>& jobs, const DeviceProfile& device);

}  // namespace moiety::tools
