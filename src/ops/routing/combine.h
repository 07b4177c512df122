// The weighted sum of each token's rows: one step.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"

namespace moiety::ops {

// CombineSpec::vectorized
constexpr bool combines_vectors(Storage y, Storage out, i32 columns) {
  return y == Storage::row_major && out == Storage::row_major && columns % kCombineVector == 0;
}

class Combine final : public Plan {
 public:
  static constexpr const char* kName = "combine";

  struct Problem {
    Device device;
    i32 tokens, top_k, columns, y_rows;
    DType input, weights, output;
    Storage y_storage, out_storage;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of tokens", UpTo{p.tokens}...);
      visit("the number of y's rows", UpTo{p.y_rows}...);
      visit("the number of rows' columns", p.top_k...);
      visit("the number of y's columns", p.columns...);
      visit("y's dtype", p.input...);
      visit("weights' dtype", p.weights...);
      visit("out's dtype", p.output...);
      visit("y", p.y_storage...);
      visit("out", p.out_storage...);
    }
  };

  using Options = CapOption;
  using Operands = CombineParams;

  Combine(const Backend& backend, const Problem& problem, Options options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  Problem problem_;
  const Step<CombineParams>* combine_;
};

}  // namespace moiety::ops
