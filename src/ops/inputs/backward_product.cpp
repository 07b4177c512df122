#include "src/ops/inputs/backward_product.h"

namespace moiety::ops {

BackwardProduct::BackwardProduct(const Backend& backend, const Projection& w, const GemmProblem& gemm,
                                 i32 dy_rows, std::string_view tactic, bool dy_is_offered)
    : dy_rows_(dy_rows), dy_is_offered_(dy_is_offered) {
  // Only writing a row moves a third of the bytes.
  fp8_ = Fp8Weights(backend, w, Pass::backward, gemm, dy_is_offered ? dy_rows / 3 : dy_rows, tactic);
  problem_ = fp8_.in(gemm);
  if (fp8_.used()) {
    dy_ = RecodedInput(backend, fp8_.projection(), problem_, ScaleSpan::block, tactic);
  } else {
    table_bytes_ = w.table_bytes();
  }
  weights_ = TransposedGemm(backend, problem_, tactic);
}

void BackwardProduct::add_steps(Steps& steps, const Names& names, std::string_view tactic) {
  const Backend& backend = steps.backend();
  if (weights_.dequantizes()) weights_.take(steps.add("dequantize", backend.dequantize(weights_.problem())));
  fp8_.add_step(steps, names.quantize_w);
  if (dy_.needed() && !takes_offered_dy())
    quantize_dy_ = steps.add(names.quantize_dy, backend.recode(dy_.problem(dy_rows_, problem_.max_sms)));
  gemm_ = steps.add(names.step, backend.gemm(problem_, tactic));
}

void BackwardProduct::run(GemmParams gemm, const Projection::Operands& w, const recode::Params& dy,
                          std::byte* scratch, Stream stream, const LoraParams& lora) const {
  if (gemm.rows == 0) return;
  if (fp8_.used()) fp8_.redirect(gemm, w, scratch, stream);
  if (quantize_dy_ != nullptr) quantize_dy_->run(dy, stream);
  weights_.run(*gemm_, gemm, scratch, stream, lora);
}

}  // namespace moiety::ops
