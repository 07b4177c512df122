// The wgmma family: Hopper's warpgroup MMA, fed by TMA.
#pragma once

#include "src/plan/family.h"
#include "src/support/error.h"

namespace moiety::wgmma {

// The generations after Hopper have no wgmma either.
inline std::string why_absent(const DeviceProfile& device) {
  return device.architecture == 90 ? ""
                                   : concat("needs compute capability 9.0; ", device.name, " has no wgmma");
}

// On 16-bit inputs, wgmma runs at twice the rate that the profile gives for mma.sync.
inline double macs_per_cycle(const DeviceProfile& device) { return 2.0 * device.mma_macs_per_cycle; }

// Measured on an H100, for each consumer warpgroup.
constexpr double kGapCycles = 30;         // in a step, when another consumer fills most of the gap
constexpr double kPromotionCycles = 300;  // to scale a stage's FP8 sums. A second consumer hides half
constexpr double kStoreCycles = 4.5;      // for a row of 128 outputs

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device);
std::vector<WgradTactic> wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device);

inline constexpr Family kFamily{.name = "wgmma",
                                .uses_tensor_cores = true,
                                .uses_tma = true,
                                .why_absent = why_absent,
                                .gemm_tactics = gemm_tactics,
                                .wgrad_tactics = wgrad_tactics,
                                .needs_specific_target = true,
                                .adds_like_mma = true,
                                .takes_transposed = true};

}  // namespace moiety::wgmma
