#include "src/ops/routing/linear.h"

namespace moiety::ops {

Linear::Linear(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend), problem_(problem), x_{problem.input, problem.k} {
  WorkspaceLayout workspace;
  if (AlignedInput::needs_copy(problem.x_storage, options.batch_invariant)) {
    x_.copy = add("copy", backend.spread(x_.problem(problem.tokens, options.max_sms)));
    x_copy_ = workspace.reserve<std::byte>(x_.bytes(problem.tokens));
  }
  const GemmProblem gemm{.spec = {.input = problem.input,
                                  .output = DType::fp32,
                                  .bias = problem.bias,
                                  .activation = Activation::identity,
                                  .x_storage = x_.copy != nullptr ? Storage::row_major : problem.x_storage,
                                  .w_storage = problem.w_storage,
                                  .out_storage = problem.out_storage},
                         .rows = problem.tokens,
                         .groups = 1,
                         .n = problem.n,
                         .k = problem.k,
                         .max_sms = options.max_sms,
                         .batch_invariant = options.batch_invariant};
  if (backend.judge({gemm, problem.tokens}).seconds_saved > 0) {
    small_batch_ = add("linear", backend.small_batch({gemm, problem.tokens}));
  } else {
    uploaded_ = workspace.reserve<Uploaded>(1);
    upload_ = add("upload", backend.upload(sizeof(Uploaded)));
    gemm_ = add("linear", backend.gemm(gemm, {}));
  }
  load({{DType::fp32, {problem.tokens, problem.n}}}, workspace.bytes());
}

void Linear::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.tokens == 0 || problem_.n == 0) return;
  GemmParams params{.x = x_.of(operands.x, operands.tokens, x_copy_.in(workspace), launch.stream),
                    .w = {.first = operands.w},
                    .out = operands.out,
                    .bias = {const_cast<void*>(operands.bias.data), 0, operands.bias.stride},
                    .rows = operands.tokens,
                    .groups = 1,
                    .n = problem_.n,
                    .k = problem_.k,
                    .columns = problem_.n};
  if (small_batch_ != nullptr) {
    small_batch_->run({params, {.tokens = operands.tokens, .top_k = 1, .experts = 1}}, launch.stream);
    return;
  }
  const Uploaded values{operands.tokens, 0};
  Uploaded* const uploaded = uploaded_.in(workspace);
  upload_->run({uploaded, &values, sizeof values}, launch.stream);
  params.offsets = {&uploaded->offset, 1, DType::int32};
  params.tile_counter = &uploaded->tile_counter;
  gemm_->run(params, launch.stream);
}

}  // namespace moiety::ops
