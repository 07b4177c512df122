// A GEMM of a layer's backward pass, dy @ w, with the passes that it may need: a TransposedGemm's for
// quantized weights, or those that bring 16-bit weights and their rows to FP8.
#pragma once

#include "src/ops/inputs/fp8_weights.h"
#include "src/ops/inputs/recoded_input.h"
#include "src/ops/inputs/transposed_gemm.h"

namespace moiety::ops {

class BackwardProduct {
 public:
  struct Names {
    const char *step, *quantize_w, *quantize_dy;
  };

  BackwardProduct() = default;
  // `gemm` is from `w.backward`, and dy has `dy_rows` rows. `tactic` may be empty. With `dy_is_offered`, an
  // earlier step that reads dy can write it in FP8, with a float32 scale for each 128 of a row.
  BackwardProduct(const Backend& backend, const Projection& w, const GemmProblem& gemm, i32 dy_rows,
                  std::string_view tactic, bool dy_is_offered = false);

  // That step must then write it where `redirect` says.
  bool takes_offered_dy() const { return dy_is_offered_ && dy_.spec().span == ScaleSpan::block; }
  void add_steps(Steps& steps, const Names& names, std::string_view tactic);

  bool present() const { return gemm_ != nullptr; }
  i32 row_sum_parts() const { return present() ? gemm_->row_sum_parts() : 0; }
  size_t scratch_bytes() const { return fp8_.bytes() + weights_.bytes(); }
  size_t dy_bytes() const { return dy_.bytes(dy_rows_); }

  // The sort zeroes one tile counter for each product. One that takes several launches needs more.
  bool wants_counter() const { return present() && gemm_->wants_tile_counter(); }
  size_t table_bytes() const { return table_bytes_; }
  size_t counter_bytes() const {
    return wants_counter() && weights_.launches() > 1 ? weights_.launches() * sizeof(u32) : 0;
  }
  void append_table(HostBlock& block, GemmParams& gemm, const Projection::Operands& w) const {
    if (table_bytes() > 0) gemm.w.table = weights_.append_table(block, w.weights.table);
  }
  void append_counters(HostBlock& block, GemmParams& gemm) const {
    if (counter_bytes() > 0) gemm.tile_counter = weights_.append_counters(block);
  }

  // Points `gemm` at its quantized dy, if it has one, and returns what would write that. `room` has
  // `dy_bytes()`.
  recode::Params redirect(GemmParams& gemm, i32 dy_rows, std::byte* room) const {
    return dy_.needed() ? dy_.redirect(gemm, dy_rows, room) : recode::Params{};
  }
  void run(GemmParams gemm, const Projection::Operands& w, const recode::Params& dy, std::byte* scratch,
           Stream stream, const LoraParams& lora) const;

 private:
  GemmProblem problem_{};
  i32 dy_rows_ = 0;
  bool dy_is_offered_ = false;
  size_t table_bytes_ = 0;
  Fp8Weights fp8_;
  RecodedInput dy_;
  TransposedGemm weights_;
  const Step<recode::Params>* quantize_dy_ = nullptr;
  const GemmStep* gemm_ = nullptr;
};

}  // namespace moiety::ops
