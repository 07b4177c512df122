// What a planner is asked, and what it answers. Nothing here holds an address.
#pragma once

#include <optional>
#include <string>

#include "kernels/common/formats/recode.h"
#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/moe.h"
#include "kernels/common/steps/sums.h"
#include "kernels/common/steps/wgrad.h"

namespace moiety {

struct GemmProblem {
  GemmSpec spec;
  i32 rows, groups, n, k;        // `rows` guides the choice; the chosen kernel takes any number
  int max_sms = 0;               // the most SMs to occupy; 0 for all
  bool batch_invariant = false;  // a row's bits must not depend on `rows`

  i32 columns() const { return is_gated(spec.activation) ? n / 2 : n; }
  bool operator==(const GemmProblem&) const = default;
};

struct WgradProblem {
  WgradSpec spec;
  i32 rows, groups, n, k;  // the step takes any number of rows up to these
  int max_sms = 0;

  bool operator==(const WgradProblem&) const = default;
};

// A GEMM of a layer that is not sorted. Its rows are the slots of `tokens` tokens; it also serves fewer.
struct SmallBatchProblem {
  GemmProblem gemm;
  i32 tokens;
};

struct SmallBatchVerdict {
  std::string refused;       // why it cannot run; empty if it can
  double seconds_saved = 0;  // against the sorted layer; negative if that is faster
};

constexpr const char* kSmallBatchTactic = "small_batch";

// The steps around the GEMMs. Their kernels take any number of tokens; `max_sms` is as above.
struct RouteProblem {
  i32 tokens, experts;
  int max_sms = 0;
};

struct SpreadProblem {
  SpreadSpec spec;
  i32 slots;
  int max_sms = 0;
};

struct RecodeProblem {
  recode::Spec spec;
  i32 rows, columns;
  int max_sms = 0;
};

struct SortProblem {
  i32 slots, experts;
  int max_sms = 0;
  std::optional<RecodeProblem> recoding;  // to do in the same launch
};

struct CombineProblem {
  CombineSpec spec;
  i32 tokens, columns;
  int max_sms = 0;
};

struct ColumnSumProblem {
  ColumnSumSpec spec;
  i32 rows, groups, columns;
  int max_sms = 0;
};

struct RowSumProblem {
  RowSumSpec spec;
  i32 slots;
  int max_sms = 0;
};

struct RouteGradientProblem {
  i32 tokens;
  int max_sms = 0;
};

struct DequantizeStepProblem {
  i32 experts, n, k;
  int max_sms = 0;
};

// One way to compute a problem, as `explain` lists it.
struct TacticReport {
  std::string name, family;
  int shared_bytes = 0;
  std::string refused;  // why it cannot run; empty if it can
  int blocks_per_sm = 0;
  double estimated_seconds = 0;  // 0 if it is refused, or if there is no estimate
};

}  // namespace moiety
