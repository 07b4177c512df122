// Why a family of kernels cannot run a problem on a card. Each reason completes "it ...", and is empty if it
// can.
#pragma once

#include <string>

#include "src/plan/tactic.h"

namespace moiety {

std::string why_not(const wgmma::Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device);
std::string why_not(const mma::Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device);
std::string why_not(const simt::Tactic& kernel, const GemmProblem& problem, const DeviceProfile& device);

// The parts that the wgrad and the small-batch kernel share.
std::string why_no_wgmma(const DeviceProfile& device);
std::string why_no_mma(DType input, const DeviceProfile& device);
std::string why_not_arranged(const GemmProblem& problem);

// A tile's gates, and its ups, must start on a multiple of `rows`.
bool splits_strips(const GemmProblem& problem, int rows);

}  // namespace moiety
