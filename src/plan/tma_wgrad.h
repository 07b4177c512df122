// What the wgrads that use TMA share on the host: their tensor maps, and what those and their tasks require.
#pragma once

#include "src/plan/family.h"

namespace moiety::tma {

// The map has two dimensions of rows with the same stride, [rows, depth], so that a box can be clipped to
// part of a stage. It starts `rows_before` rows before b, and those must never be read.
void encode_b(wgrad::Arguments& args, const WgradSpec& spec, int depth, int rows_before,
              const Launcher& launcher);

// Both operands, if they are in bands. A box is a square.
void encode_bands(wgrad::Arguments& args, const Launcher& launcher);

bool can_store(const WgradProblem& problem);
void encode_out(wgrad::Arguments& args, const WgradSpec& spec, const Launcher& launcher);

std::string why_not(const WgradProblem& problem, int tile_m);

}  // namespace moiety::tma
