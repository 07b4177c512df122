// The mma family: mma.sync, fed by cp.async. It runs on every card from compute capability 7.5 on.
#pragma once

#include "src/plan/family.h"
#include "src/support/error.h"

namespace moiety::mma {

inline std::string why_absent(const DeviceProfile& device) {
  return device.has_mma() ? "" : concat("needs compute capability 7.5 or later; ", device.name, " is older");
}

inline std::string why_not_input(DType input, const DeviceProfile& device) {
  if (input != DType::bf16 || device.has_bf16_mma()) return {};
  return concat("needs float16 inputs on ", device.name,
                ", whose tensor cores have no bfloat16; that takes the slower simt family");
}

// Without cp.async a third stage would hold nothing.
constexpr int kFewestStages = 2;

// Measured on an H100.
constexpr double kEfficiency = 0.8;  // of the profile's rate for mma.sync
constexpr double kGapCycles = 250;   // in a step, for its copies and its barrier
constexpr double kStoreCycles = 15;  // for a row of 128 outputs
constexpr double kMemoryStall = 0.06;

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device);
std::vector<WgradTactic> wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device);

inline constexpr Family kFamily{.name = "mma",
                                .uses_tensor_cores = true,
                                .uses_tma = false,
                                .why_absent = why_absent,
                                .gemm_tactics = gemm_tactics,
                                .wgrad_tactics = wgrad_tactics,
                                .adds_like_mma = true,
                                .takes_transposed = true};

}  // namespace moiety::mma
