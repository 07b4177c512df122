// A GEMM with transposed weights, as a backward pass has. If they are quantized and no tactic reads them so,
// a few experts at a time are dequantized into the workspace, and the GEMM runs on their groups.
#pragma once

#include "src/ops/core/host_block.h"
#include "src/ops/core/transposed.h"

namespace moiety::ops {

class TransposedGemm {
 public:
  // Of the experts that are dequantized together, unless one alone is larger.
  static constexpr size_t kMostBytes = size_t{64} << 20;

  TransposedGemm() = default;
  // If it dequantizes, `gemm` becomes the problem of one launch. An empty `tactic` means any.
  TransposedGemm(const Backend& backend, GemmProblem& gemm, std::string_view tactic);

  bool dequantizes() const { return weights_.codes != DType::none; }
  DequantizeStepProblem problem() const { return {experts_at_once_, rows_, columns_, max_sms_}; }
  void take(const Step<dequantize::Params>* step) { step_ = step; }

  size_t bytes() const { return experts_at_once_ * expert_bytes(); }
  // GemmParams::tile_counter is null, or points at this many zeroed words.
  i32 launches() const { return launches_; }

  // Both return where their values will be on the device. An empty table is nowhere.
  const Matrix* append_table(HostBlock& block, std::span<const Matrix> stored) const;
  u32* append_counters(HostBlock& block) const;

  // `room` has `bytes()`.
  void run(const GemmStep& gemm, const GemmParams& params, std::byte* room, Stream stream,
           const LoraParams& lora = {}) const;

 private:
  // Codes are described as they lie.
  Matrix as_read(const Matrix& stored) const { return quantized_ ? stored : transposed(stored); }
  i64 stride() const;
  size_t expert_bytes() const { return static_cast<size_t>(rows_) * stride() * bytes_of(spec_.input); }

  bool quantized_ = false;
  GemmSpec spec_{.input = DType::bf16};  // of a launch
  packed::Unit weights_{};
  i32 rows_ = 0, columns_ = 0;  // of an expert as it is stored
  i32 experts_at_once_ = 0, launches_ = 1;
  int max_sms_ = 0;
  const Step<dequantize::Params>* step_ = nullptr;
};

}  // namespace moiety::ops
