#include "src/ops/moe/sorted.h"

#include "src/ops/core/named_tactic.h"
#include "src/ops/routing/combine.h"

namespace moiety::ops {

SortedPipeline::SortedPipeline(Steps& steps, const MoeProblem& problem, const MoeOptions& options,
                               ChunkGemms gemms, i32 tokens) {
  const Backend& backend = steps.backend();
  const FeedForward& experts = problem.experts;
  auto& [up, down] = gemms;
  const auto add_gemm = [&](const char* name, const GemmProblem& gemm, const char* argument,
                            const std::string& tactic) {
    return steps.add(name, with_tactic(argument, tactic,
                                       [&](std::string_view named) { return backend.gemm(gemm, named); }));
  };
  if (problem.weight_on_input) up.spec.x_scale = DType::fp32;

  // The activations are scaled in blocks, which an epilogue can do, unless that would rule out fast sums.
  const ScaleSpan hidden_span =
      experts.down.fast_accumulation ? RecodedInput::usual_span(experts.down) : ScaleSpan::block;
  const bool needs_whole_rows = hidden_span == ScaleSpan::row && !experts.down.static_scale;
  x_ = RecodedInput(backend, experts.up, up, RecodedInput::usual_span(experts.up));
  hidden_ = RecodedInput(backend, experts.down, down, hidden_span);
  up.spec.requantizes = is_fp8(hidden_.spec().output) && !problem.saves && !needs_whole_rows;
  up_requantizes_ = up.spec.requantizes =
      up.spec.requantizes && backend.has_tensor_cores_for(up, options.up_tactic);
  // They must follow each other. Under a cap, their blocks together would be too many.
  overlaps_gemms_ = options.max_sms == 0 && up_requantizes_ == hidden_.needed() && experts.intermediate() > 0;

  SortProblem sort{up.rows, experts.count(), options.max_sms};
  if (x_.needed()) sort.recoding = x_.problem(tokens, options.max_sms);
  sort_ = steps.add(sort.recoding ? "recode and sort" : "sort", backend.sort(sort));
  up_ = add_gemm("up", up, "up_tactic", options.up_tactic);
  if (hidden_.needed() && !up_requantizes_)
    hidden_.take(steps.add("requantize", backend.recode(hidden_.problem(down.rows, options.max_sms))));
  down_ = add_gemm("down", down, "down_tactic", options.down_tactic);
  const CombineSpec combine{problem.input, problem.weights, problem.output,
                            combines_vectors(Storage::row_major, problem.out_storage, problem.hidden()),
                            problem.addend};
  combine_ = steps.add("combine", backend.combine({combine, tokens, problem.hidden(), options.max_sms}));
}

void SortedPipeline::run(const MoeProblem& problem, Chunk& chunk, const ChunkScratch& scratch,
                         std::byte* workspace, Stream stream) const {
  auto& [slots, up, down, out, addend] = chunk;
  std::byte* const recoded_hidden = scratch.recoded_hidden.in(workspace);
  SortParams sort = scratch.sort.params(slots, workspace);
  up.offsets = down.offsets = {sort.offsets, 1, DType::int32};
  up.gather = sort.token_of_row;
  up.x_scale = {sort.weight_of_row, 1};
  up.tile_counter = sort.counters;
  down.tile_counter = sort.counters + 1;
  if (overlaps_gemms_) up.progress = down.progress = sort.counters + kTileCounters;
  down.out = {scratch.y.in(workspace), scratch.y_stride, 1};

  if (up_requantizes_) {
    const recode::Params hidden = hidden_.redirect(down, down.rows, recoded_hidden);
    up.out = hidden.out;
    up.out_scale = hidden.x_scales;
    up.out_scales = hidden.out_scales;
  }

  if (x_.needed()) sort.recoding = x_.redirect(up, slots.tokens, scratch.x.in(workspace));
  sort_->run(sort, stream);
  up_->run(up, stream);
  hidden_.run(down, down.rows, recoded_hidden, stream,
              slots.experts > 0 ? &sort.offsets[slots.experts - 1] : nullptr);
  down_->run(down, stream);
  combine_->run({.y = down.out,
                 .weights = problem.weight_on_input ? Matrix{} : slots.weights,
                 .out = out,
                 .rows = {sort.row_of_slot, slots.top_k, 1, DType::int32},
                 .tokens = slots.tokens,
                 .top_k = slots.top_k,
                 .columns = down.columns,
                 .y_rows = down.rows,
                 .consumes_y = true,
                 .addend = addend,
                 .only_y_pending = down.rows > 0},
                stream);
}

}  // namespace moiety::ops
