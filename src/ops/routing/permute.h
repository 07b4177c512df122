// Copies of the tokens, sorted by expert: sort, then spread.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"
#include "src/ops/core/workspace.h"

namespace moiety::ops {

class Permute final : public Plan {
 public:
  static constexpr const char* kName = "permute";

  struct Problem {
    Device device;
    i32 tokens, top_k, experts, columns;
    DType type;
    Storage x_storage, out_storage;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of tokens", UpTo{p.tokens}...);
      visit("the number of ids' columns", p.top_k...);
      visit("num_experts", p.experts...);
      visit("the number of x's columns", p.columns...);
      visit("x's dtype", p.type...);
      visit("x", p.x_storage...);
      visit("out", p.out_storage...);
    }
  };

  using Options = CapOption;

  struct Operands {
    i32 tokens;
    Matrix x;
    IndexMatrix ids;
    Matrix out;
    i32* offsets;
    i32* rows;
  };

  Permute(const Backend& backend, const Problem& problem, Options options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  Problem problem_;
  Part<i32> no_rows_, histograms_;
  const Step<UploadParams>* upload_ = nullptr;
  const Step<SortParams>* sort_;
  const Step<SpreadParams>* spread_;
};

}  // namespace moiety::ops
