// Few enough kernels to compile at every change, which between them take every branch on a constant.
#pragma once

#include <string>
#include <vector>

#include "src/cuda/kernel_source.h"

namespace moiety::tools {

struct Job {
  std::string name;
  Target target;
  KernelSource source;
  int registers = 0;  // that it must be given; 0 for any number
};

// For every target: each tactic that it offers, and the small kernels.
std::vector<Job> covering_set();

}  // namespace moiety::tools
