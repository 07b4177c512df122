// What a planner is asked, and what it answers. Nothing here holds an address.
#pragma once

#include <optional>
#include <string>

#include "kernels/common/formats/recode.h"
#include "kernels/common/steps/dglu_squares.h"
#include "kernels/common/steps/gemm.h"
#include "kernels/common/steps/moe.h"
#include "kernels/common/steps/reorder.h"
#include "kernels/common/steps/small_batch.h"
#include "kernels/common/steps/sums.h"
#include "kernels/common/steps/wgrad.h"

namespace moiety {

struct GemmProblem {
  GemmSpec spec;
  i32 rows, groups, n, k;        // `rows` guides the choice; the chosen kernel takes any number
  int max_sms = 0;               // the most SMs to occupy; 0 for all
  bool batch_invariant = false;  // a row's bits must not depend on `rows`
  i32 expected_rows = 0;  // how many of `rows` the groups will probably hold; 0 for all. It is only a hint
  struct Shared {
    i32 rows, n, k;
    bool operator==(const Shared&) const = default;
  } shared{};  // if the spec joins a shared expert

  i32 likely_rows() const { return expected_rows > 0 ? lesser(expected_rows, rows) : rows; }
  i32 columns() const { return is_gated(spec.activation) ? n / 2 : n; }
  i32 stored_rows() const { return spec.transposed ? k : n; }
  i32 stored_columns() const { return spec.transposed ? n : k; }
  bool operator==(const GemmProblem&) const = default;

  GemmProblem joined_by(const GemmProblem& other) const {
    GemmProblem both = *this;
    both.spec.joins_shared = true;
    both.shared = {other.rows, other.n, other.k};
    return both;
  }
  // The two parts of such a problem. The shared one keeps the spec, as the kernel does.
  GemmProblem routed_part() const {
    GemmProblem part = *this;
    part.spec.joins_shared = false;
    part.shared = {};
    return part;
  }
  // What the tuner measures.
  GemmProblem plain_part() const {
    GemmProblem part = routed_part();
    part.spec.lora = {};
    return part;
  }
  // Of transposed weights: the same GEMM, once they have been written out in the type of x.
  GemmProblem dequantized() const {
    GemmProblem plain = *this;
    plain.spec.codes = DType::none;
    plain.spec.form = {};
    plain.spec.w_storage = Storage::column_major;
    plain.spec.transposed = false;
    return plain;
  }
  GemmProblem shared_part() const {
    return {spec, shared.rows, 1, shared.n, shared.k, max_sms, batch_invariant};
  }
};

struct WgradProblem {
  WgradSpec spec;
  i32 rows, groups, n, k;  // the step takes any number of rows up to these
  int max_sms = 0;

  bool operator==(const WgradProblem&) const = default;
};

// A step of a low-rank adapter. The storage of x and of w, the factors, says whether they are read in
// vectors.
struct LoraProblem {
  LoraProduct product;
  GemmSpec spec;
  i32 rows, groups, adapters, width, shrunk_columns;
  int max_sms = 0;
};

// A GEMM of a layer that is not sorted. Its rows are the slots of `tokens` tokens; it also serves fewer.
struct SmallBatchProblem {
  GemmProblem gemm;
  i32 tokens;
  std::optional<GemmProblem> shared;
  i32 router_experts = 0;  // among which it routes; 0 if it is given the ids
  GateSpec gate{};
  // Of an up GEMM. The specs and the depths are as if the rows were in the weights' order already.
  Sorted sorted_up{}, sorted_down{};
  i32 x_columns = 0;
};

// The adapters of such a layer, which are one step between its GEMMs.
struct SlotLoraProblem {
  GemmSpec up;
  SlotLoraSpec spec;
  i32 slots, hidden, intermediate;
  i32 up_rank, down_rank;  // the most of any part
  int max_sms = 0;
};

// A router's GEMM, whose spec's input is the dtype of its weights.
struct LogitsProblem {
  GemmProblem gemm;
  DType x;
};

// On a kernel that is made for a few tokens.
struct Verdict {
  std::string refused;       // why it cannot run; empty if it can
  double seconds_saved = 0;  // against the general kernels; negative if those are faster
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

struct SquaresProblem {
  squares::Spec spec;
  i32 groups, rows, columns;
  int max_sms = 0;
};

struct DgluSquaresProblem {
  GemmSpec gemm;
  squares::DgluSpec spec;
  i32 groups, rows, columns;
  int max_sms = 0;
};

// How a card multiplies 16-bit operands that it may quantize to FP8.
enum class Fp8Recipe : u8 {
  none,     // it would gain nothing
  squares,  // float32 scales: one for 128 by 128 weights, and one for 128 of a row
  micro,    // MXFP8
};

constexpr WeightForm form_of(Fp8Recipe recipe) {
  if (recipe == Fp8Recipe::micro) return squares::kMicroUnit.form;
  return {.arrangement = Arrangement::fp8_blocks, .square_blocks = true};
}

struct ReorderProblem {
  i32 rows, columns, places;
  int max_sms = 0;
  reorder::Rows kind = reorder::Rows::groups;
  i32 top_k = 1;  // of tokens
};

struct FilledRowsProblem {
  recode::Spec recoding;    // with no output, the rows are copied
  i32 rows, expected_rows;  // that it may write, and that it probably will
  i32 columns;
  int max_sms = 0;

  bool recodes() const { return recoding.output != DType::none; }
};

struct SortProblem {
  i32 slots, experts;
  int max_sms = 0;
  std::optional<RecodeProblem> recoding;  // to do in the same launch, as is the gate
  // Only a layer needs the rest.
  i32 tokens = 0;
  i32 router_experts = 0;  // among which it first routes the tokens; 0 if it is given the ids
  GateSpec gate{};

  bool routes() const { return router_experts > 0; }
  int scratch_words() const { return sort_scratch_words(slots, routes() ? tokens : 0); }
  bool takes_two_passes() const { return scratch_words() > 0 && experts > 0; }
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
  std::string withheld{};        // why it runs only if it is named; empty if it may be chosen

  const std::string& why_ineligible() const { return refused.empty() ? withheld : refused; }
  bool is_eligible() const { return why_ineligible().empty(); }
};

}  // namespace moiety
