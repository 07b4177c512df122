// The small-batch kernel: whether it can run a GEMM, whether it should, its source and its launch. It
// replaces a layer's sort and combine too, so it is a step of its own and is not listed among the families.
#pragma once

#include "src/plan/launch.h"
#include "src/plan/source.h"

namespace moiety {

Verdict judge(const SmallBatchProblem& problem, const DeviceProfile& device);
// The same GEMM in a sorted layer, which quantizes its rows for FP8 weights.
GemmProblem sorted_problem(const SmallBatchProblem& problem);

KernelSource small_batch_source(const SmallBatchProblem& problem);
TacticReport small_batch_report(const SmallBatchProblem& problem, const DeviceProfile& device);
LaunchShape launch_shape(const SmallBatchProblem& problem, const DeviceProfile& device);

// The adapters' kernel, against the two shrinks of a sorted layer.
Verdict judge(const SlotLoraProblem& problem, const DeviceProfile& device);
KernelSource slot_lora_source(const SlotLoraProblem& problem);
LaunchShape launch_shape(const SlotLoraProblem& problem, const DeviceProfile& device);

}  // namespace moiety
