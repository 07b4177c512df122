// The two GEMMs of some experts, and the passes that quantized weights want before each; see RecodedInput and
// OrderedInput.
#pragma once

#include "src/ops/inputs/ordered_input.h"
#include "src/ops/inputs/recoded_input.h"
#include "src/ops/projection/feed_forward.h"

namespace moiety::ops {

template <class Gemm>
struct UpAndDown {
  Gemm up, down;
};

struct ExpertGemms : UpAndDown<GemmProblem> {
  // `given` read their rows as they come. The tactics may be empty.
  ExpertGemms(const Backend& backend, const FeedForward& experts, const UpAndDown<GemmProblem>& given,
              UpAndDown<std::string_view> tactics, UpAndDown<WeighedRows> weighed_rows);

  // Whether `hidden` takes a launch. Otherwise it is not needed, or the up GEMM's epilogue does it.
  bool has_pass_between() const { return hidden.needed() && !up.spec.requantizes; }
  // Whether the down GEMM may start on the groups that the up GEMM has finished. They must follow each other,
  // and under a cap their blocks together would be too many.
  bool overlap() const {
    return up.max_sms == 0 && !has_pass_between() && !down.spec.lora.present() && down.k > 0 &&
           !ordered_x.needed() && !ordered_hidden.needed();
  }

  RecodedInput x, hidden;
  OrderedInput ordered_x, ordered_hidden;
};

}  // namespace moiety::ops
