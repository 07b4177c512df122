// x as the tensor cores take it for weights whose columns are sorted; see ColumnOrder. A pass writes a row
// for each of the GEMM's, in its expert's order. The GEMM then sees ordinary packed weights, with a column
// for each place, and gathers nothing. It comes after any RecodedInput.
//
// Where that would not bring the GEMM onto the tensor cores, x stays as it is, and the simt family looks up
// each column's place.
#pragma once

#include "src/ops/projection/projection.h"

namespace moiety::ops {

class OrderedInput {
 public:
  OrderedInput() = default;
  // Makes `gemm`, which is the product with `w`, read the result.
  OrderedInput(const Backend& backend, const Projection& w, GemmProblem& gemm);

  // What `gemm` becomes once its rows are in the weights' order, however they get there.
  static GemmProblem in_order(const Projection& w, GemmProblem gemm) {
    gemm.spec.form.sorted = false;
    gemm.k = w.depth();
    return gemm;
  }

  // Of so many rows in the order of `w`, or 0 if it has none.
  static size_t bytes(const Projection& w, size_t rows);

  bool needed() const { return problem_.places > 0; }
  // Its rows are the GEMM's groups, unless `follow_sort` was called.
  const ReorderProblem& problem() const { return problem_; }
  void follow_sort(i32 top_k);
  void take(const Step<reorder::Params>* step) { step_ = step; }

  // Aligned rows in `room`, which has their `bytes`.
  Matrix rows_in(std::byte* room) const;
  // If it is needed: writes `out`, which may be x unless that was gathered, and points `gemm` at it. Gathered
  // rows need their `sort`.
  void run(GemmParams& gemm, const Matrix& out, Stream stream, const SortParams* sort = nullptr) const;

 private:
  ReorderProblem problem_{};
  bool gathers_ = false;
  const Step<reorder::Params>* step_ = nullptr;
};

}  // namespace moiety::ops
