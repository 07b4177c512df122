#include "src/cuda/kernel_source.h"

namespace moiety::cuda {
namespace {

std::string recoding_constant(const recode::Spec& spec) {
  const auto& [input, output, span, vectorized, scales, scales_only, zips] = spec;
  return constant("recode::Spec kSpec", input, output, span, vectorized, scales, scales_only, zips);
}

}  // namespace

KernelSource wgrad_segments_source(const WgradSpec& spec) {
  return {"kernels/wgrad/segments.cu", "moiety_wgrad_segments",
          configuration("kernels/wgrad/plan.h", constant("bool kIsQuantized", spec.is_quantized()))};
}

KernelSource wgrad_sum_source(const WgradSpec& spec) {
  return {"kernels/wgrad/sum.cu", "moiety_wgrad_sum", configuration("kernels/wgrad/plan.h", constant(spec))};
}

KernelSource lora_source(const LoraProblem& problem) {
  const std::string constants = configuration("kernels/lora/plan.h", constant(problem.spec));
  if (problem.product == LoraProduct::shrink)
    return {"kernels/lora/shrink.cu", "moiety_lora_shrink", constants};
  return {"kernels/lora/gradient.cu", "moiety_lora_gradient", constants};
}

KernelSource route_source(int experts) {
  return {"kernels/moe/route.cu", "moiety_route",
          configuration("kernels/common/base.h", router_constant(experts))};
}

KernelSource sort_source(const SortProblem& problem) {
  constexpr recode::Spec kUnused{DType::bf16, DType::bf16};  // but the header must compile
  return {"kernels/moe/sort.cu", "moiety_sort",
          configuration("kernels/common/steps/moe.h",
                        constant("bool kRecodes", problem.recoding.has_value()) +
                            recoding_constant(problem.recoding ? problem.recoding->spec : kUnused) +
                            router_constant(problem.router_experts) + constant(problem.gate))};
}

KernelSource reorder_source() { return {"kernels/moe/reorder.cu", "moiety_reorder", ""}; }

KernelSource spread_source(const SpreadSpec& spec) {
  const auto& [type, vectorized] = spec;
  return {"kernels/moe/spread.cu", "moiety_spread",
          configuration("kernels/common/steps/moe.h", constant("SpreadSpec kSpec", type, vectorized))};
}

KernelSource recode_source(const recode::Spec& spec) {
  return {"kernels/quant/recode.cu", "moiety_recode",
          configuration("kernels/common/formats/recode.h", recoding_constant(spec))};
}

KernelSource squares_source(const squares::Spec& spec) {
  const auto& [input, grouped, straight, turned] = spec;
  return {"kernels/quant/squares.cu", "moiety_squares",
          configuration("kernels/common/formats/squares.h",
                        constant("squares::Spec kSpec", input, grouped, straight, turned))};
}

KernelSource dglu_squares_source(const GemmSpec& gemm, const squares::DgluSpec& spec) {
  const auto& [writes_dz, straight] = spec;
  return {"kernels/quant/dglu_squares.cu", "moiety_dglu_squares",
          configuration("kernels/common/steps/dglu_squares.h",
                        constant(gemm) + constant("squares::DgluSpec kDglu", writes_dz, straight))};
}

KernelSource filled_rows_source(const FilledRowsProblem& problem) {
  if (!problem.recodes()) return {"kernels/moe/copy_filled.cu", "moiety_copy_filled", ""};
  return {"kernels/moe/recode_filled.cu", "moiety_recode_filled",
          recode_source(problem.recoding).configuration};
}

KernelSource combine_source(const CombineSpec& spec) {
  const auto& [input, weights, output, vectorized, addend] = spec;
  return {"kernels/moe/combine.cu", "moiety_combine",
          configuration("kernels/common/steps/moe.h",
                        constant("CombineSpec kSpec", input, weights, output, vectorized, addend))};
}

KernelSource column_sums_source(const ColumnSumSpec& spec) {
  const auto& [input, vectorized] = spec;
  return {"kernels/moe/column_sums.cu", "moiety_column_sums",
          configuration("kernels/common/steps/sums.h", constant("ColumnSumSpec kSpec", input, vectorized))};
}

KernelSource row_sums_source(const RowSumSpec& spec) {
  const auto& [left, right, vectorized] = spec;
  return {
      "kernels/moe/row_sums.cu", "moiety_row_sums",
      configuration("kernels/common/steps/sums.h", constant("RowSumSpec kSpec", left, right, vectorized))};
}

KernelSource route_gradient_source() {
  return {"kernels/moe/route_gradient.cu", "moiety_route_gradient", ""};
}

KernelSource dequantize_source() { return {"kernels/quant/dequantize.cu", "moiety_dequantize", ""}; }

KernelSource upload_source(int words) {
  return {"kernels/moe/upload.cu", "moiety_upload",
          configuration("kernels/common/base.h", constant("int kWords", words))};
}

KernelSource convert_source() { return {"kernels/quant/convert.cu", "moiety_convert", ""}; }

KernelSource transfer_source() { return {"kernels/quant/transfer.cu", "moiety_transfer", ""}; }

KernelSource swizzle_source(const swizzle::Spec& spec) {
  const auto& [inverse, columnwise, aligned] = spec;
  return {"kernels/quant/swizzle.cu", "moiety_swizzle",
          configuration("kernels/common/formats/swizzle.h",
                        constant("swizzle::Spec kSpec", inverse, columnwise, aligned))};
}

KernelSource plain_rows_source(const plain_rows::Spec& spec) {
  const auto& [input, output, columnwise, vectorized] = spec;
  return {"kernels/quant/plain_rows.cu", "moiety_plain_rows",
          configuration("kernels/common/formats/plain_rows.h",
                        constant("plain_rows::Spec kSpec", input, output, columnwise, vectorized))};
}

KernelSource mxfp8_source(const mxfp8::Spec& spec) {
  const auto& [input, columnwise, swizzled, vectorized] = spec;
  return {"kernels/quant/mxfp8.cu", "moiety_mxfp8",
          configuration("kernels/common/formats/mxfp8.h",
                        constant("mxfp8::Spec kSpec", input, columnwise, swizzled, vectorized))};
}

}  // namespace moiety::cuda
