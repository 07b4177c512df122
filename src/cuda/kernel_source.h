// The kernels that belong to no family, and run on any card.
#pragma once

#include <string>

#include "kernels/common/formats/mxfp8.h"
#include "kernels/common/formats/plain_rows.h"
#include "kernels/common/formats/swizzle.h"
#include "kernels/common/steps/moe.h"
#include "kernels/common/steps/sums.h"
#include "src/plan/device.h"
#include "src/plan/problem.h"
#include "src/plan/source.h"

namespace moiety::cuda {

KernelSource wgrad_segments_source(const WgradSpec& spec);
KernelSource wgrad_sum_source(const WgradSpec& spec);
KernelSource lora_source(const LoraProblem& problem);
KernelSource route_source(int experts);
KernelSource sort_source(const SortProblem& problem = {});
KernelSource reorder_source();
KernelSource spread_source(const SpreadSpec& spec);
KernelSource recode_source(const recode::Spec& spec);
KernelSource squares_source(const squares::Spec& spec);
KernelSource dglu_squares_source(const GemmSpec& gemm, const squares::DgluSpec& spec);
KernelSource filled_rows_source(const FilledRowsProblem& problem = {});
KernelSource combine_source(const CombineSpec& spec);
KernelSource column_sums_source(const ColumnSumSpec& spec);
KernelSource row_sums_source(const RowSumSpec& spec);
KernelSource route_gradient_source();
KernelSource dequantize_source();
KernelSource upload_source(int words);
KernelSource convert_source();
KernelSource transfer_source();
KernelSource swizzle_source(const swizzle::Spec& spec);
KernelSource mxfp8_source(const mxfp8::Spec& spec);
KernelSource plain_rows_source(const plain_rows::Spec& spec);

}  // namespace moiety::cuda
