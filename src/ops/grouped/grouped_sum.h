// Each group's column sums: one step.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"

namespace moiety::ops {

class GroupedSum final : public Plan {
 public:
  static constexpr const char* kName = "grouped_sum";

  struct Problem {
    Device device;
    i32 rows, groups, columns;
    DType input, output;
    Storage y_storage;

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of rows", UpTo{p.rows}...);
      visit("the number of groups", p.groups...);
      visit("the number of y's columns", p.columns...);
      visit("y's dtype", p.input...);
      visit("out's dtype", p.output...);
      visit("y", p.y_storage...);
    }
  };

  using Options = CapOption;
  using Operands = ColumnSumParams;  // with no scratch

  GroupedSum(const Backend& backend, const Problem& problem, Options options);

  const Problem& problem() const { return problem_; }
  void run(Operands operands, const moiety_launch& launch) const;

 private:
  Problem problem_;
  const Step<ColumnSumParams>* sum_;
};

}  // namespace moiety::ops
