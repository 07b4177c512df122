#include "src/ops/moe/fused_moe.h"

namespace moiety::ops {

FusedMoe::FusedMoe(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      scratch_(problem, chunk_tokens(problem.tokens, problem.saves, options.max_workspace_bytes,
                                     [&](i32 tokens) { return ChunkScratch(problem, tokens).bytes; })),
      x_{problem.input, problem.hidden()} {
  const i32 tokens = scratch_.tokens;
  const Projection& up = problem.experts.up;
  if (scratch_.table_bytes > 0) upload_ = add("upload", backend.upload(scratch_.table_bytes));
  // Recoding x aligns it as well.
  const bool may_recode = problem.x_codes != DType::none || up.form.is_fp8() || up.static_scale;
  if (!may_recode && AlignedInput::needs_copy(problem.x_storage, options.batch_invariant))
    x_.copy = add("copy", backend.spread(x_.problem(tokens, options.max_sms)));

  const ChunkGemms gemms(problem, options, tokens,
                         x_.copy != nullptr ? Storage::row_major : problem.x_storage);
  if (SmallBatchPipeline::is_chosen(backend, problem, options, gemms, tokens)) {
    small_batch_.emplace(steps(), problem, gemms, tokens);
  } else {
    sorted_.emplace(steps(), problem, options, gemms, tokens);
  }

  std::vector<Output> outputs{{problem.output, {problem.tokens, problem.hidden()}}};
  if (problem.saves) outputs.push_back({problem.input, {gemms.up.rows, up.n}});
  load(std::move(outputs), scratch_.bytes, count_chunks(problem.tokens, tokens));
}

// A chunk reads its tokens of x before it writes the same tokens of out, which is why out may be x.
void FusedMoe::run(Operands operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.tokens == 0 || problem_.writes_nothing()) return;
  if (upload_ != nullptr) upload_tables(operands.experts, workspace, launch.stream);
  if (operands.tokens <= scratch_.tokens) return run_chunk(operands, workspace, launch.stream);
  for (i32 first = 0; first < operands.tokens;) {
    const i32 tokens = lesser(scratch_.tokens, operands.tokens - first);
    run_chunk(operands.part(problem_, first, tokens), workspace, launch.stream);
    first += tokens;
  }
}

void FusedMoe::run_chunk(const Operands& operands, std::byte* workspace, Stream stream) const {
  Chunk chunk(problem_, operands, scratch_, workspace);
  chunk.up.x = x_.of(chunk.up.x, operands.tokens, scratch_.x.in(workspace), stream);
  if (small_batch_) small_batch_->run(problem_, chunk, stream);
  if (sorted_) sorted_->run(problem_, chunk, scratch_, workspace, stream);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void FusedMoe::upload_tables(FeedForward::Operands& experts, std::byte* workspace,
                                               Stream stream) const {
  HostBlock block(scratch_.tables.in(workspace));
  experts.up.append_table_to(block);
  experts.down.append_table_to(block);
  block.send(*upload_, stream);
}

}  // namespace moiety::ops
