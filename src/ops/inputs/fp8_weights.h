// FP8 weights that stand in for 16-bit ones in one GEMM, where the precision allows it. They are the caller's
// copy, or else are quantized into the workspace if that is faster than not. From there on the GEMM is like
// any other with FP8 weights, so a RecodedInput quantizes its rows.
#pragma once

#include "src/ops/inputs/weight_quantizer.h"

namespace moiety::ops {

class Fp8Weights {
 public:
  Fp8Weights() = default;
  // `gemm` is the product with `w` in that pass, and its own pass would quantize `x_rows` rows. `tactic` may
  // be empty.
  Fp8Weights(const Backend& backend, const Projection& w, Pass pass, const GemmProblem& gemm, i32 x_rows,
             std::string_view tactic);

  bool used() const { return source_ != Source::none; }
  const Projection& projection() const { return image_.projection(); }
  // `gemm` with these weights, if they are used.
  GemmProblem in(const GemmProblem& gemm) const;

  size_t bytes() const;
  void add_step(Steps& steps, const char* name);
  // `room` has `bytes()`.
  Weights run(const Projection::Operands& w, std::byte* room, Stream stream) const;
  // The same, for a GEMM that is to read them.
  void redirect(GemmParams& gemm, const Projection::Operands& w, std::byte* room, Stream stream) const {
    const Weights fp8 = run(w, room, stream);
    gemm.w = fp8.experts;
    gemm.w_scales = fp8.scales;
  }

 private:
  enum class Source : u8 { none, copy, call };

  Source source_ = Source::none;
  Projection plain_{};
  Pass pass_ = Pass::forward;
  DType type_ = DType::none;
  int max_sms_ = 0;
  Fp8Image image_;
  size_t place_in_copy_ = 0;
  WeightQuantizer quantizer_;
};

}  // namespace moiety::ops
