// From an argument struct to what an operation takes. A call that passes its check builds no string.
#pragma once

#include "src/api/arguments.h"
#include "src/ops/grouped/grouped_gemm.h"
#include "src/ops/routing/combine.h"
#include "src/ops/routing/permute.h"
#include "src/ops/routing/route.h"

namespace moiety::api {

template <class Operation>
struct Call {
  typename Operation::Problem problem;
  typename Operation::Operands operands;
};

int read_max_sms(i32 max_sms);
// One value, or one for each of w's experts.
ops::ExpertScalars read_expert_scalars(Arguments& read, const char* name, const moiety_tensor* given,
                                       const Tensor& w);

Call<ops::GroupedGemm> check(const moiety_grouped_gemm_args& args, Phase phase);
Call<ops::Route> check(const moiety_route_args& args, Phase phase);
Call<ops::Permute> check(const moiety_permute_args& args, Phase phase);
Call<ops::Combine> check(const moiety_combine_args& args, Phase phase);

}  // namespace moiety::api
