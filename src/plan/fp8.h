// Whether it pays to quantize 16-bit operands to FP8 before they are multiplied.
#pragma once

#include <string_view>

#include "src/plan/device.h"
#include "src/plan/problem.h"

namespace moiety {

Fp8Recipe fp8_recipe_of(const DeviceProfile& device);

// Whether the cost model expects `plain` to take longer than `fp8` does, after passes that read and write
// `pass_bytes`. If a tactic is named, whether that can run `fp8`.
bool gains(const GemmProblem& plain, const GemmProblem& fp8, double pass_bytes, const DeviceProfile& device,
           std::string_view name);
bool gains(const WgradProblem& plain, const WgradProblem& fp8, double pass_bytes, const DeviceProfile& device,
           std::string_view name);

}  // namespace moiety
