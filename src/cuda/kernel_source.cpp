#include "src/cuda/kernel_source.h"

#include "kernels/common/steps/route.h"
#include "src/support/error.h"

namespace moiety::cuda {
namespace {

std::string literal(int value) { return std::to_string(value); }
std::string literal(bool value) { return value ? "true" : "false"; }
std::string literal(DType value) { return "DType{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(Activation value) { return "Activation{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(GateLayout value) { return "GateLayout{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(Storage value) { return "Storage{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(Gathered value) { return "Gathered{" + literal(static_cast<int>(value)) + "}"; }
std::string literal(ScaleSpan value) { return "ScaleSpan{" + literal(static_cast<int>(value)) + "}"; }

std::string literal(const WeightForm& form) {
  const auto& [arrangement, row_factors, scales, zeros, group, square_blocks] = form;
  return concat("WeightForm{Arrangement{", static_cast<int>(arrangement), "}, ", literal(row_factors), ", ",
                literal(scales), ", ", literal(zeros), ", ", int{group}, ", ", literal(square_blocks), "}");
}

std::string literal(const GradientSpec& spec) {
  const auto& [present, activation, layout, beta, keeps_activation, sums_rows] = spec;
  return concat("GradientSpec{", literal(present), ", ", literal(activation), ", ", literal(layout), ", ",
                literal(beta), ", ", literal(keeps_activation), ", ", literal(sums_rows), "}");
}

// Callers take their struct apart with a structured binding, which stops compiling when it gains a field.
template <class... Fields>
std::string constant(const char* declaration, const Fields&... fields) {
  return "__device__ constexpr " + std::string(declaration) + "{" + ((literal(fields) + ", ") + ...) + "};\n";
}

std::string constant(const GemmSpec& spec) {
  const auto& [input, output, alpha, bias, row_bias, row_scale, activation, layout, gather, accumulate, x, w,
               out, x_scale, expert_activation, codes, form, x_scales, fast_accumulation, requantizes,
               preactivation, gradient] = spec;
  return constant("GemmSpec kSpec", input, output, alpha, bias, row_bias, row_scale, activation, layout,
                  gather, accumulate, x, w, out, x_scale, expert_activation, codes, form, x_scales,
                  fast_accumulation, requantizes, preactivation, gradient);
}

std::string configuration(const char* header, const std::string& constants) {
  return concat("#pragma once\n#include \"kernels/common/", header, "\"\nnamespace moiety {\n", constants,
                "}\n");
}

KernelSource source_of(const GemmSpec& spec, const wgmma::Tactic& tactic) {
  const auto& [consumers, max_tokens, stages, cluster, slice_tokens, slices, blocks_per_sm, splits_k, flipped,
               scales_sums] = tactic;
  return {"kernels/gemm/wgmma/kernel.cu", "moiety_gemm_wgmma",
          configuration("plans/wgmma_plan.h",
                        constant(spec) + constant("wgmma::Tactic kTactic", consumers, max_tokens, stages,
                                                  cluster, slice_tokens, slices, blocks_per_sm, splits_k,
                                                  flipped, scales_sums))};
}

KernelSource source_of(const GemmSpec& spec, const mma::Tactic& tactic) {
  const auto& [panels, max_tokens, row_warps, token_warps, stages, blocks_per_sm, ragged] = tactic;
  return {"kernels/gemm/mma/kernel.cu", "moiety_gemm_mma",
          configuration("plans/mma_plan.h",
                        constant(spec) + constant("mma::Tactic kTactic", panels, max_tokens, row_warps,
                                                  token_warps, stages, blocks_per_sm, ragged))};
}

KernelSource source_of(GemmSpec spec, const simt::Tactic& tactic) {
  spec.x_storage = spec.w_storage = Storage::strided;  // one kernel serves them all
  const auto& [max_tokens, blocks_per_sm] = tactic;
  return {"kernels/gemm/simt.cu", "moiety_gemm_simt",
          configuration("plans/simt_plan.h",
                        constant(spec) + constant("simt::Tactic kTactic", max_tokens, blocks_per_sm))};
}

// The planner has checked the storage of dy and x, so one kernel serves every kind.
std::string constant(const WgradSpec& spec) {
  const auto& [input, output, gathered, accumulate, dy, x, out] = spec;
  return constant("WgradSpec kSpec", input, output, gathered, accumulate, Storage::strided, Storage::strided,
                  out);
}

KernelSource source_of(const WgradSpec& spec, const wgrad::WgmmaTactic& tactic) {
  const auto& [stages, cluster, slices] = tactic;
  return {"kernels/wgrad/wgmma.cu", "moiety_wgrad_wgmma",
          configuration("plans/wgrad_plan.h",
                        constant(spec) + constant("wgrad::WgmmaTactic kTactic", stages, cluster, slices))};
}

KernelSource source_of(const WgradSpec& spec, const wgrad::MmaTactic& tactic) {
  const auto& [stages] = tactic;
  return {"kernels/wgrad/mma.cu", "moiety_wgrad_mma",
          configuration("plans/wgrad_plan.h", constant(spec) + constant("wgrad::MmaTactic kTactic", stages))};
}

KernelSource source_of(const WgradSpec& spec, const wgrad::SimtTactic& /*tactic*/) {
  return {"kernels/wgrad/simt.cu", "moiety_wgrad_simt", configuration("plans/wgrad_plan.h", constant(spec))};
}

}  // namespace

KernelSource gemm_source(const GemmSpec& spec, const Tactic& tactic) {
  return std::visit([&](const auto& kernel) { return source_of(spec, kernel); }, tactic.kernel);
}

KernelSource wgrad_source(const WgradSpec& spec, const WgradTactic& tactic) {
  return std::visit([&](const auto& kernel) { return source_of(spec, kernel); }, tactic.kernel);
}

KernelSource wgrad_segments_source() { return {"kernels/wgrad/segments.cu", "moiety_wgrad_segments", ""}; }

KernelSource wgrad_sum_source(const WgradSpec& spec) {
  return {"kernels/wgrad/sum.cu", "moiety_wgrad_sum", configuration("plans/wgrad_plan.h", constant(spec))};
}

KernelSource route_source(int experts) {
  return {"kernels/moe/route.cu", "moiety_route",
          configuration("base.h", constant("int kPerLane", route_experts_per_lane(experts)))};
}

KernelSource small_batch_source(GemmSpec spec) {
  spec.out_storage = Storage::strided;  // one kernel serves them all
  return {"kernels/moe/small_batch/kernel.cu", "moiety_small_batch",
          configuration("steps/gemm.h", constant(spec))};
}

KernelSource sort_source(const SortProblem& problem) {
  if (!problem.recoding) return {"kernels/moe/sort.cu", "moiety_sort", ""};
  return {"kernels/moe/recode_and_sort.cu", "moiety_recode_and_sort",
          recode_source(problem.recoding->spec).configuration};
}

KernelSource spread_source(const SpreadSpec& spec) {
  const auto& [type, vectorized] = spec;
  return {"kernels/moe/spread.cu", "moiety_spread",
          configuration("steps/moe.h", constant("SpreadSpec kSpec", type, vectorized))};
}

KernelSource recode_source(const recode::Spec& spec) {
  const auto& [input, output, span, vectorized] = spec;
  return {"kernels/quant/recode.cu", "moiety_recode",
          configuration("formats/recode.h", constant("recode::Spec kSpec", input, output, span, vectorized))};
}

KernelSource combine_source(const CombineSpec& spec) {
  const auto& [input, weights, output, vectorized, addend] = spec;
  return {"kernels/moe/combine.cu", "moiety_combine",
          configuration("steps/moe.h",
                        constant("CombineSpec kSpec", input, weights, output, vectorized, addend))};
}

KernelSource column_sums_source(const ColumnSumSpec& spec) {
  const auto& [input, vectorized] = spec;
  return {"kernels/moe/column_sums.cu", "moiety_column_sums",
          configuration("steps/sums.h", constant("ColumnSumSpec kSpec", input, vectorized))};
}

KernelSource row_sums_source(const RowSumSpec& spec) {
  const auto& [left, right, vectorized] = spec;
  return {"kernels/moe/row_sums.cu", "moiety_row_sums",
          configuration("steps/sums.h", constant("RowSumSpec kSpec", left, right, vectorized))};
}

KernelSource route_gradient_source() {
  return {"kernels/moe/route_gradient.cu", "moiety_route_gradient", ""};
}

KernelSource dequantize_source() { return {"kernels/quant/dequantize.cu", "moiety_dequantize", ""}; }

KernelSource upload_source(int words) {
  return {"kernels/moe/upload.cu", "moiety_upload", configuration("base.h", constant("int kWords", words))};
}

KernelSource convert_source() { return {"kernels/quant/convert.cu", "moiety_convert", ""}; }

KernelSource swizzle_source(const swizzle::Spec& spec) {
  const auto& [inverse, columnwise, aligned] = spec;
  return {"kernels/quant/swizzle.cu", "moiety_swizzle",
          configuration("formats/swizzle.h", constant("swizzle::Spec kSpec", inverse, columnwise, aligned))};
}

KernelSource plain_rows_source(const plain_rows::Spec& spec) {
  const auto& [input, output, columnwise, vectorized] = spec;
  return {"kernels/quant/plain_rows.cu", "moiety_plain_rows",
          configuration("formats/plain_rows.h",
                        constant("plain_rows::Spec kSpec", input, output, columnwise, vectorized))};
}

KernelSource mxfp8_source(const mxfp8::Spec& spec) {
  const auto& [input, columnwise, swizzled, vectorized] = spec;
  return {"kernels/quant/mxfp8.cu", "moiety_mxfp8",
          configuration("formats/mxfp8.h",
                        constant("mxfp8::Spec kSpec", input, columnwise, swizzled, vectorized))};
}

}  // namespace moiety::cuda
