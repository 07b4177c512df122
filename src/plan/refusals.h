// The reasons for refusing a problem that several families share. Each completes "it ...", and is empty if it
// does not apply.
#pragma once

#include <string>

#include "src/plan/device.h"
#include "src/plan/problem.h"

namespace moiety {

constexpr const char* kCannotRequantize = "cannot quantize its output; naming it adds a pass that does";

// What a family needs of its operands if it copies them by vectors into the tiles of operand_tile.h.
std::string why_not_tensor_cores(const GemmProblem& problem, const DeviceProfile& device);
std::string why_not_tensor_cores(const WgradSpec& spec);
// For a family with no block-scaled wgrad.
std::string why_not_unscaled(const WgradSpec& spec);

// What block-scaled MMA needs besides, if TMA loads its operands.
std::string why_not_block_scaled(const GemmProblem& problem);

std::string why_not_arranged(const GemmProblem& problem);

// A tile's gates, and its ups, must start on a multiple of `rows`.
bool splits_strips(const GemmProblem& problem, int rows);

// Whether an epilogue has only to round its outputs to 16 bits, and store them in whole vectors.
bool stores_rounded_vectors(const GemmProblem& problem);

}  // namespace moiety
