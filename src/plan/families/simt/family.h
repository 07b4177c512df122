// The simt family: CUDA cores, for any card, dtype, strides and alignment.
#pragma once

#include "src/plan/family.h"

namespace moiety::simt {

inline std::string why_absent(const DeviceProfile& /*device*/) { return {}; }

// Measured on an H100.
inline Pace pace_on(const DeviceProfile& device, bool decodes) {
  constexpr double kEfficiency = 0.5;                              // of the CUDA cores' rate
  constexpr double kGapCycles = 1500, kDecodingGapCycles = 30000;  // elements are loaded one by one
  constexpr double kStoreCycles = 16;
  constexpr double kMemoryStall = 0.5;
  return {.macs_per_cycle = kEfficiency * device.core_macs_per_cycle(),
          .gap_cycles = decodes ? kDecodingGapCycles : kGapCycles,
          .store_cycles = kStoreCycles,
          .memory_stall = kMemoryStall};
}

std::vector<GemmTactic> gemm_tactics(const GemmProblem& problem, const DeviceProfile& device);
std::vector<WgradTactic> wgrad_tactics(const WgradProblem& problem, const DeviceProfile& device);

inline constexpr Family kFamily{.name = "simt",
                                .uses_tensor_cores = false,
                                .uses_tma = false,
                                .why_absent = why_absent,
                                .gemm_tactics = gemm_tactics,
                                .wgrad_tactics = wgrad_tactics};

}  // namespace moiety::simt
