#pragma once

#include "kernels/common/steps/sums.h"

namespace moiety::cpu {

void sum_columns(const ColumnSumSpec& spec, const ColumnSumParams& p);
void finish_row_sums(const RowSumSpec& spec, const RowSumParams& p);

}  // namespace moiety::cpu
