#include "src/ops/inputs/ordered_input.h"

#include "src/ops/core/shapes.h"

namespace moiety::ops {
namespace {

constexpr DType kRowType = DType::bf16;  // or any as wide

i64 stride_for(i32 places) { return padded_stride(kRowType, places, kCacheLineBytes); }

}  // namespace

OrderedInput::OrderedInput(const Backend& backend, const Projection& w, GemmProblem& gemm) {
  if (!w.form.sorted || bytes_of(gemm.spec.input) != bytes_of(kRowType)) return;
  GemmProblem ordered = in_order(w, gemm);
  ordered.spec.gather = false;
  ordered.spec.x_storage = Storage::row_major;
  if (!backend.has_tensor_cores_for(ordered, {})) return;
  problem_ = {.rows = gemm.rows, .columns = w.k, .places = w.places, .max_sms = gemm.max_sms};
  gathers_ = gemm.spec.gather;
  gemm = ordered;
}

void OrderedInput::follow_sort(i32 top_k) {
  problem_.kind = gathers_ ? reorder::Rows::tokens : reorder::Rows::sorted;
  problem_.top_k = top_k;
}

size_t OrderedInput::bytes(const Projection& w, size_t rows) {
  return w.form.sorted ? rows * stride_for(w.places) * bytes_of(kRowType) : 0;
}

Matrix OrderedInput::rows_in(std::byte* room) const { return {room, stride_for(problem_.places), 1}; }

void OrderedInput::run(GemmParams& gemm, const Matrix& out, Stream stream, const SortParams* sort) const {
  if (step_ == nullptr) return;
  reorder::Params params{.x = gemm.x,
                         .out = out,
                         .order = gemm.w_scales.order,
                         .rows = problem_.kind,
                         .groups = gemm.grouping(),
                         .only_x_pending = gemm.only_x_pending};
  if (sort != nullptr) {
    params.row_of_slot = sort->row_of_slot;
    params.slots = sort->slots;
  }
  step_->run(params, stream);
  gemm.x = out;
  gemm.k = problem_.places;
  gemm.only_x_pending = gemm.only_x_pending || gemm.rows > 0;
}

}  // namespace moiety::ops
