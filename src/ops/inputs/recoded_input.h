// x as the tensor cores take it for given weights. FP8 weights want FP8 rows with float32 scales, and packed
// ones 16-bit rows. Any other x is rewritten first, if that brings its GEMM onto the tensor cores.
//
// Weights that are in order also take rows with scales like their own, if a tactic has block-scaled MMA.
// Those are rows that come so, or 16-bit ones that the projection's precision allows to be quantized. Other
// 4-bit weights take FP8 rows if that precision allows it, a tactic decodes them to FP8, and that is faster.
//
// A static scale takes effect on every device. Where the products are not in FP8, x keeps its dtype and is
// rounded to the values that FP8 would have held.
#pragma once

#include <optional>

#include "src/ops/projection/projection.h"

namespace moiety::ops {

// The rows whose quantizing has to pay for itself, if weights are decoded to FP8. Without, it need not.
using WeighedRows = std::optional<i32>;

class RecodedInput {
 public:
  RecodedInput() = default;
  // Makes `gemm`, which is the product with `w`, read the result. `span` is that of the scales with which
  // 16-bit rows would be quantized for FP8 weights. `tactic` may be empty.
  RecodedInput(const Backend& backend, const Projection& w, GemmProblem& gemm, ScaleSpan span,
               std::string_view tactic, WeighedRows weighed_rows = {});

  // What `gemm` would become, if packed weights then meet quantized rows.
  static std::optional<GemmProblem> in_precision(const Backend& backend, const Projection& w,
                                                 const GemmProblem& gemm, std::string_view tactic);

  // For FP8 rows that no GEMM can read where they lie. If nothing else was needed, they keep their codes and
  // get float32 scales, of the span that `gemm` has.
  void insist(const GemmProblem& gemm);

  // FP8 rows are scaled as their weights are: in blocks, or else by row.
  static ScaleSpan usual_span(const Projection& w) {
    return w.form.arrangement == Arrangement::fp8_blocks ? ScaleSpan::block : ScaleSpan::row;
  }

  // Of `rows` 16-bit rows once they are quantized for `w`, or 0 if they never are. Quantized rows with their
  // scales never take more than 16-bit rows of whole cache lines.
  static size_t quantized_bytes(const Projection& w, i64 rows);
  size_t bytes(i32 rows) const;

  bool needed() const { return spec_.output != DType::none; }
  const recode::Spec& spec() const { return spec_; }
  RecodeProblem problem(i32 rows, int max_sms) const { return {spec_, rows, columns_, max_sms}; }
  void take(const Step<recode::Params>* step) { step_ = step; }

  // Points `gemm` at rows in `room`, and returns what would write them there.
  recode::Params redirect(GemmParams& gemm, i32 rows, std::byte* room) const;
  // Does both, if it is needed. `rows` are those of x; see recode::Params for `used_rows`.
  void run(GemmParams& gemm, i32 rows, std::byte* room, Stream stream, const i32* used_rows = nullptr) const {
    if (step_ == nullptr) return;
    recode::Params params = redirect(gemm, rows, room);
    params.used_rows = used_rows;
    step_->run(params, stream);
  }

 private:
  recode::Spec spec_{};
  i32 columns_ = 0;
  const Step<recode::Params>* step_ = nullptr;
};

}  // namespace moiety::ops
