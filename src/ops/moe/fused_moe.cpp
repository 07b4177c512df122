#include "src/ops/moe/fused_moe.h"

namespace moiety::ops {
namespace {

// Recoding x aligns it as well.
bool may_recode_x(const MoeProblem& problem, const FeedForward& experts) {
  return problem.x_codes != DType::none || experts.up.form.is_fp8() || experts.up.static_scale;
}

// An up GEMM that requantizes needs less. That is worked out only for the whole batch, so that the workspace
// which a call asks for always holds it.
i32 tokens_at_once(const Backend& backend, const MoeProblem& problem, const MoeOptions& options) {
  return chunk_tokens(problem.tokens, problem.saves, options.max_workspace_bytes, [&](i32 tokens) {
    return options.max_workspace_bytes > 0 && tokens == problem.tokens
               ? SortedPipeline::bytes_at_once(backend, problem, options)
               : ChunkScratch(problem, tokens, false).bytes;
  });
}

}  // namespace

FusedMoe::FusedMoe(const Backend& backend, const Problem& given, const Options& options)
    : Plan(kName, backend),
      given_(given),
      fp8_(backend, given, options),
      problem_(fp8_.problem()),
      chunk_tokens_(fp8_.bytes() > 0 ? problem_.tokens : tokens_at_once(backend, problem_, options)),
      scratch_(problem_, chunk_tokens_, false),
      x_{problem_.input, problem_.hidden()} {
  const Problem& problem = problem_;
  const i32 tokens = chunk_tokens_;
  fp8_.add_steps(steps());
  if (scratch_.table_bytes > 0) upload_ = add("upload", backend.upload(scratch_.table_bytes));
  const bool reads_x_as_it_is = !may_recode_x(problem, problem.experts) ||
                                (problem.has_shared() && !may_recode_x(problem, problem.shared));
  if (reads_x_as_it_is && AlignedInput::needs_copy(problem.x_storage, options.batch_invariant))
    x_.copy = add("copy", backend.spread(x_.problem(tokens, options.max_sms)));

  const ChunkGemms gemms(problem, options, tokens,
                         x_.copy != nullptr ? Storage::row_major : problem.x_storage);
  if (SmallBatchPipeline::is_chosen(backend, problem, options, gemms, scratch_, tokens)) {
    small_batch_.emplace(steps(), problem, gemms, tokens);
  } else {
    sorted_.emplace(backend, problem, options, gemms);
    scratch_ = ChunkScratch(problem, tokens, sorted_->requantizes());
    sorted_->add_steps(steps(), problem, options, scratch_, tokens);
  }

  std::vector<Output> outputs{{problem.output, {problem.tokens, problem.hidden()}}};
  if (problem.saves) outputs.push_back({problem.input, {gemms.routed.up.rows, problem.experts.up.n}});
  load(std::move(outputs), fp8_.bytes() + scratch_.bytes, count_chunks(problem.tokens, tokens));
}

void FusedMoe::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.tokens == 0 || problem_.writes_nothing()) return;
  if (upload_ != nullptr || fp8_.used()) return stage_and_run(operands, workspace, launch.stream);
  run_chunks(operands, workspace, launch.stream);
}

// A chunk reads its tokens of x before it writes the same tokens of out, which is why out may be x.
void FusedMoe::run_chunks(const Operands& operands, std::byte* workspace, Stream stream) const {
  if (operands.tokens <= chunk_tokens_) return run_chunk(operands, workspace, stream);
  for (i32 first = 0; first < operands.tokens;) {
    const i32 tokens = lesser(chunk_tokens_, operands.tokens - first);
    run_chunk(operands.part(problem_, first, tokens), workspace, stream);
    first += tokens;
  }
}

void FusedMoe::run_chunk(const Operands& operands, std::byte* workspace, Stream stream) const {
  Chunk chunk(problem_, operands, scratch_, workspace);
  if (x_.copy != nullptr) {  // in the room of experts that do not recode it
    const ExpertScratch& room = may_recode_x(problem_, problem_.experts) ? scratch_.shared : scratch_.routed;
    chunk.routed.up.x = chunk.shared.up.x = x_.of(operands.x, operands.tokens, room.x.in(workspace), stream);
  }
  if (small_batch_) small_batch_->run(problem_, chunk, scratch_, workspace, stream);
  if (sorted_) sorted_->run(problem_, chunk, scratch_, workspace, stream);
}

// Out of line, so that only the calls whose weights need a launch first take a HostBlock's worth of stack.
[[gnu::noinline]] void FusedMoe::stage_and_run(Operands operands, std::byte* workspace, Stream stream) const {
  fp8_.run(operands, workspace, stream);
  workspace += fp8_.bytes();
  if (upload_ != nullptr) {
    HostBlock block(scratch_.tables.in(workspace));
    operands.experts.up.append_table_to(block);
    operands.experts.down.append_table_to(block);
    block.send(*upload_, stream);
  }
  run_chunks(operands, workspace, stream);
}

}  // namespace moiety::ops
