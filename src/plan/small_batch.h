// Whether the small-batch kernel can run a GEMM, whether it should, and its launch.
#pragma once

#include "src/plan/launch.h"

namespace moiety {

SmallBatchVerdict judge(const SmallBatchProblem& problem, const DeviceProfile& device);
// The same GEMM in a sorted layer, which quantizes its rows for FP8 weights.
GemmProblem sorted_problem(const SmallBatchProblem& problem);

LaunchShape launch_shape(const SmallBatchProblem& problem, const DeviceProfile& device);

}  // namespace moiety
