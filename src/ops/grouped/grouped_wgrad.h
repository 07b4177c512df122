// The gradient of a grouped GEMM's weights: an upload and a pass over each operand if the call needs them,
// then one wgrad step.
#pragma once

#include "src/ops/core/host_block.h"
#include "src/ops/core/plan.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/plain_operand.h"
#include "src/ops/inputs/wgrad_product.h"

namespace moiety::ops {

class GroupedWgrad final : public Plan {
 public:
  static constexpr const char* kName = "grouped_wgrad";

  struct Problem {
    Device device;
    i32 rows, groups, n, k;
    RowsForm dy, x;  // their plain types are the same
    DType output;
    Storage out_storage;
    bool separate_out, accumulate;
    bool may_quantize;  // 16-bit operands, to FP8

    bool operator==(const Problem&) const = default;

    static void properties(auto visit, const auto&... p) {
      visit("the device", p.device...);
      visit("the number of rows", UpTo{p.rows}...);
      visit("the number of experts", p.groups...);
      visit("the number of dy's columns", p.n...);
      visit("the number of x's columns", p.k...);
      visit("dy's dtype", p.dy.type...);
      visit("x's dtype", p.x.type...);
      visit("whether dy_scale is column-wise", p.dy.columnwise...);
      visit("whether x_scale is column-wise", p.x.columnwise...);
      visit("out's dtype", p.output...);
      visit("accumulate", p.accumulate...);
      visit("whether precision allows FP8", p.may_quantize...);
      visit("whether out is separate", p.separate_out...);
      visit("dy", p.dy.storage...);
      visit("x", p.x.storage...);
      visit("out", p.out_storage...);
    }
  };

  using Options = TacticOptions;

  struct Operands {
    i32 rows;
    ScaledRows dy, x;
    IndexVector offsets;
    Weights out;
  };

  GroupedWgrad(const Backend& backend, const Problem& problem, const Options& options);

  const Problem& problem() const { return problem_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  const Matrix* upload(std::span<const Matrix> table, std::byte* workspace, Stream stream) const;

  Problem problem_;
  bool is_block_scaled_;
  const Step<UploadParams>* upload_ = nullptr;
  PlainOperand dy_, x_;
  WgradProduct wgrad_;
  Part<std::byte> dy_room_, x_room_, scratch_;
};

}  // namespace moiety::ops
