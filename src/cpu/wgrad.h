// The gradient of a grouped GEMM's weights, on the GEMM's kernels.
#pragma once

#include "kernels/common/steps/wgrad.h"
#include "src/cpu/block.h"

namespace moiety::cpu {

void grouped_wgrad(const Kernel& kernel, const WgradSpec& spec, const WgradParams& params);

}  // namespace moiety::cpu
