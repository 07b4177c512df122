#include "src/ops/inputs/fp8_weights.h"

#include "src/ops/inputs/recoded_input.h"

namespace moiety::ops {

Fp8Weights::Fp8Weights(const Backend& backend, const Projection& w, Pass pass, const GemmProblem& gemm,
                       i32 x_rows, std::string_view tactic)
    : plain_(w), pass_(pass), type_(gemm.spec.input), max_sms_(gemm.max_sms) {
  if (!w.may_quantize || w.lora.present() || gemm.k == 0) return;
  const bool has_copy = w.fp8_copy != Fp8Recipe::none;
  const Fp8Recipe recipe = has_copy ? w.fp8_copy : Fp8Image::recipe_for(w, backend);
  // Quantizing in the call pays only for some batches, so a batch-invariant one never does.
  if (recipe == Fp8Recipe::none || (!has_copy && (gemm.batch_invariant || w.storage == Storage::strided)))
    return;
  image_ = Fp8Image(w, recipe, pass);
  if (pass == Pass::backward) place_in_copy_ = Fp8Image(w, recipe, Pass::forward).bytes();
  source_ = has_copy ? Source::copy : Source::call;
  if (has_copy && tactic.empty()) return;

  GemmProblem fp8 = in(gemm);
  const RecodedInput x(backend, projection(), fp8, ScaleSpan::block, tactic);
  const double values = 1.0 * gemm.k * (1.0 * gemm.groups * gemm.n + x_rows);
  if (!x.spec().quantizes() || !backend.gains(gemm, fp8, values * (bytes_of(type_) + 1), tactic))
    source_ = Source::none;
}

GemmProblem Fp8Weights::in(const GemmProblem& gemm) const {
  GemmProblem fp8 = gemm;
  if (used()) fp8.spec = projection().forward(gemm.spec, gemm.rows).spec;
  return fp8;
}

size_t Fp8Weights::bytes() const {
  return source_ == Source::call ? image_.bytes() + plain_.table_bytes() : 0;
}

void Fp8Weights::add_step(Steps& steps, const char* name) {
  if (source_ != Source::call) return;
  WeightQuantizer::ForPasses<squares::Scaling> scalings{};
  (pass_ == Pass::forward ? scalings.forward : scalings.backward) = image_.scaling();
  quantizer_ = WeightQuantizer(steps, name, plain_, type_, scalings, max_sms_);
}

Weights Fp8Weights::run(const Projection::Operands& w, std::byte* room, Stream stream) const {
  if (source_ == Source::copy) return image_.to_read(w.fp8_copy + place_in_copy_);
  const squares::Image image = image_.to_write(room);
  quantizer_.run(w.weights, {image, image}, room + image_.bytes(), stream);  // which writes only one
  return image_.to_read(room);
}

}  // namespace moiety::ops
