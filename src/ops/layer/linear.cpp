#include "src/ops/layer/linear.h"

#include "src/ops/routing/combine.h"

namespace moiety::ops {

Linear::Linear(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend), problem_(problem), x_{problem.w.type, problem.w.projection.k} {
  const auto& [type, w] = problem.w;
  const i32 tokens = problem.tokens;
  if (type != problem.input) {
    const bool vectorized = combines_vectors(problem.x_storage, Storage::row_major, w.k);
    const CombineSpec only_addend{problem.input, DType::fp32, type, vectorized, problem.input};
    widen_x_ = add("convert", backend.combine({only_addend, tokens, w.k, options.max_sms}));
  } else if (AlignedInput::needs_copy(problem.x_storage, options.batch_invariant)) {
    x_.copy = add("copy", backend.spread(x_.problem(tokens, options.max_sms)));
  }
  const bool copies_x = widen_x_ != nullptr || x_.copy != nullptr;
  WorkspaceLayout workspace;
  x_copy_ = workspace.reserve<std::byte>(copies_x ? x_.bytes(tokens) : 0);

  GemmProblem gemm = w.forward({.input = type,
                                .output = DType::fp32,
                                .activation = Activation::identity,
                                .x_storage = copies_x ? Storage::row_major : problem.x_storage,
                                .out_storage = Storage::row_major},
                               tokens);
  gemm.max_sms = options.max_sms;
  gemm.batch_invariant = options.batch_invariant;
  if (backend.judge({gemm, tokens}).seconds_saved > 0) {
    small_batch_ = add("linear", backend.small_batch({gemm, tokens}));
  } else {
    uploaded_ = workspace.reserve<Uploaded>(1);
    upload_ = add("upload", backend.upload(sizeof(Uploaded)));
    gemm_ = add("linear", backend.gemm(gemm, {}));
  }

  if (problem.out_storage != Storage::row_major) {
    aligned_out_ = workspace.reserve<float>(aligned_elements(DType::fp32, tokens, w.n));
    copy_out_ = add("copy", backend.spread({{DType::fp32, false}, tokens, options.max_sms}));
  }
  load({{DType::fp32, {tokens, w.n}}}, workspace.bytes());
}

void Linear::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  const Projection& w = problem_.w.projection;
  if (operands.tokens == 0 || w.n == 0) return;

  const Matrix out =
      copy_out_ != nullptr ? aligned_rows(aligned_out_.in(workspace), DType::fp32, w.n) : operands.out;
  const Matrix x = rows_of(operands, workspace, launch.stream);
  multiply(w.forward(operands.w, {.x = x, .out = out, .rows = operands.tokens, .columns = w.n}), workspace,
           launch.stream);
  if (copy_out_ != nullptr) {
    copy_out_->run({.x = out, .out = operands.out, .tokens = operands.tokens, .top_k = 1, .columns = w.n},
                   launch.stream);
  }
}

Matrix Linear::rows_of(const Operands& operands, std::byte* workspace, Stream stream) const {
  if (widen_x_ == nullptr) return x_.of(operands.x, operands.tokens, x_copy_.in(workspace), stream);
  const Matrix wide{x_copy_.in(workspace), x_.stride(), 1};
  widen_x_->run({.out = wide, .tokens = operands.tokens, .columns = x_.columns, .addend = operands.x},
                stream);
  return wide;
}

void Linear::multiply(GemmParams params, std::byte* workspace, Stream stream) const {
  if (small_batch_ != nullptr)
    return small_batch_->run({params, {.tokens = params.rows, .top_k = 1, .experts = 1}}, stream);
  const Uploaded values{params.rows, 0};
  Uploaded* const uploaded = uploaded_.in(workspace);
  upload_->run({uploaded, &values, sizeof values}, stream);
  params.offsets = {&uploaded->offset, 1, DType::int32};
  params.tile_counter = &uploaded->tile_counter;
  gemm_->run(params, stream);
}

}  // namespace moiety::ops
