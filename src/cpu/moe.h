// The steps around the GEMMs, as kernels/common/steps/moe.h defines them.
#pragma once

#include "kernels/common/steps/moe.h"

namespace moiety::cpu {

void sort_slots(const SortParams& p);
void spread_rows(const SpreadSpec& spec, const SpreadParams& p);
void combine_rows(const CombineSpec& spec, const CombineParams& p);

// The one recoding that the CPU is asked for: see recode::Spec::rounds.
void round_rows(DType type, const recode::Params& p);

// Writes 0 to the rows in [first_row, end_row).
void zero_rows(DType type, const Matrix& out, i32 first_row, i32 end_row, i32 columns);

}  // namespace moiety::cpu
