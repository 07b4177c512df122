#include "src/ops/inputs/transposed_gemm.h"

#include <algorithm>

#include "src/ops/core/chunks.h"
#include "src/ops/core/shapes.h"

namespace moiety::ops {

TransposedGemm::TransposedGemm(const Backend& backend, GemmProblem& gemm, std::string_view tactic)
    : quantized_(gemm.spec.transposed) {
  if (!quantized_ || backend.has_tensor_cores_for(gemm, tactic)) return;
  weights_ = gemm.spec.unit();
  gemm = gemm.dequantized();
  spec_ = gemm.spec;
  rows_ = gemm.k;
  columns_ = gemm.n;
  max_sms_ = gemm.max_sms;
  if (gemm.groups == 0) return;

  const size_t fitting = std::clamp<size_t>(kMostBytes / std::max<size_t>(expert_bytes(), 1), 1, gemm.groups);
  launches_ = ceil_div(gemm.groups, static_cast<i32>(fitting));
  experts_at_once_ = ceil_div(gemm.groups, launches_);
  gemm.rows = static_cast<i32>(ceil_div<i64>(i64{gemm.rows} * experts_at_once_, gemm.groups));
  gemm.groups = experts_at_once_;
}

i64 TransposedGemm::stride() const { return padded_stride(spec_.input, columns_, kVectorBytes); }

const Matrix* TransposedGemm::append_table(HostBlock& block, std::span<const Matrix> stored) const {
  const auto* const table = reinterpret_cast<const Matrix*>(block.end());
  for (const Matrix& matrix : stored) block.append_one(as_read(matrix));
  return stored.empty() ? nullptr : table;
}

u32* TransposedGemm::append_counters(HostBlock& block) const {
  auto* const counters = reinterpret_cast<u32*>(block.end());
  for (i32 launch = 0; launch < launches_; ++launch) block.append_one(u32{0});
  return counters;
}

void TransposedGemm::run(const GemmStep& gemm, const GemmParams& params, std::byte* room, Stream stream,
                         const LoraParams& lora) const {
  if (!dequantizes()) return gemm.run_adapted(params, lora, stream);
  if (params.rows == 0 || params.columns == 0) return;
  const i64 expert_stride = rows_ * stride();
  for (i32 launch = 0; launch < launches_; ++launch) {
    const i32 first = launch * experts_at_once_;
    GemmParams part = params;
    part.groups = lesser(experts_at_once_, params.groups - first);
    part.w = {.first = {room, 1, stride()}, .expert_stride = expert_stride};
    part.w_scales = {};
    part.offsets = elements_from(first, params.offsets, params.offsets.type);
    part.alpha = elements_from(first, params.alpha, spec_.alpha);
    part.beta = elements_from(first, params.beta, spec_.gradient.beta);
    part.bias = rows_from(first, params.bias, spec_.bias);
    part.expert_activation = rows_from(first, params.expert_activation, spec_.expert_activation);
    part.continues = launch > 0;
    part.zero_tail = params.zero_tail && launch == launches_ - 1;
    part.only_x_pending = false;
    if (params.tile_counter != nullptr) part.tile_counter += launch;
    LoraParams part_lora = lora;
    for (int i = 0; i < kLoraParts; ++i)
      part_lora.factors[i].first = lora.factors[i].matrix(spec_.lora.factors[i], 0, first);

    step_->run({.codes = params.w,
                .codes_type = weights_.codes,
                .form = weights_.form,
                .scales = params.w_scales,
                .first_expert = first,
                .out = {.first = {room, stride(), 1}, .expert_stride = expert_stride},
                .output = spec_.input,
                .experts = part.groups,
                .n = rows_,
                .k = columns_},
               stream);
    gemm.run_adapted(part, part_lora, stream);
  }
}

}  // namespace moiety::ops
