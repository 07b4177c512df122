#include "src/ops/moe/chunk.h"

#include "src/ops/core/shapes.h"
#include "src/ops/inputs/recoded_input.h"

namespace moiety::ops {

ChunkScratch::ChunkScratch(const MoeProblem& problem, i32 chunk_tokens)
    : tokens(chunk_tokens),
      hidden_stride(padded_stride(problem.input, problem.experts.intermediate(), kCacheLineBytes)),
      y_stride(padded_stride(problem.input, problem.hidden(), kCacheLineBytes)) {
  if (tokens == 0 || problem.writes_nothing()) return;
  const Projection &up = problem.experts.up, &down = problem.experts.down;
  const size_t rows = static_cast<size_t>(tokens) * problem.top_k;
  const size_t hidden_bytes = rows * hidden_stride * bytes_of(problem.input);
  const size_t row_bytes = y_stride * bytes_of(problem.input);
  const bool rewrites_x =
      problem.x_codes != DType::none || problem.x_storage != Storage::row_major || up.static_scale;
  const auto fp8_bytes = [](const Projection& reader, size_t count) {
    return reader.form.is_fp8() ? RecodedInput::fp8_bytes(static_cast<i64>(count), reader.k) : 0;
  };

  WorkspaceLayout layout;
  table_bytes = up.table_bytes() + down.table_bytes();
  tables = layout.reserve<std::byte>(table_bytes);
  sort = SortScratch(layout, problem.experts.count(), rows, problem.weight_on_input);
  hidden = layout.reserve<std::byte>(hidden_bytes);
  recoded_hidden = layout.reserve<std::byte>(down.static_scale ? hidden_bytes : fp8_bytes(down, rows));
  // A copy of x cannot borrow y, which the down GEMM fills while the up GEMM still reads.
  x = layout.reserve<std::byte>(rewrites_x ? tokens * row_bytes : fp8_bytes(up, tokens));
  y = layout.reserve<std::byte>(rows * row_bytes);
  bytes = layout.bytes();
}

ChunkGemms::ChunkGemms(const MoeProblem& problem, const MoeOptions& options, i32 tokens, Storage x_storage)
    : up(problem.experts.up.forward(
          {.input = problem.x_type(),
           .output = problem.input,
           .activation = problem.experts.activation,
           .layout = problem.experts.layout,
           .gather = true,
           .x_storage = x_storage,
           .out_storage = problem.saves ? problem.preactivation_storage : Storage::row_major,
           .expert_activation = problem.experts.expert_activation,
           .preactivation = problem.saves ? problem.input : DType::none},
          tokens * problem.top_k)),
      down(problem.experts.down.forward({.input = problem.input,
                                         .output = problem.input,
                                         .activation = Activation::identity,
                                         .x_storage = Storage::row_major,
                                         .out_storage = Storage::row_major},
                                        tokens * problem.top_k)) {
  up.max_sms = down.max_sms = options.max_sms;
  up.batch_invariant = down.batch_invariant = options.batch_invariant;
}

Chunk::Chunk(const MoeProblem& problem, const MoeOperands& operands, const ChunkScratch& scratch,
             std::byte* workspace)
    : slots(operands.slots(problem)),
      up(problem.experts.up.forward(operands.experts.up,
                                    {.x = operands.x,
                                     .out = {scratch.hidden.in(workspace), scratch.hidden_stride, 1},
                                     .activation = operands.experts.activation,
                                     .expert_activation = operands.experts.expert_activation,
                                     .rows = operands.tokens * problem.top_k,
                                     .columns = problem.experts.intermediate(),
                                     .zero_tail = problem.saves,
                                     .preactivation = operands.preactivation})),
      down(problem.experts.down.forward(
          operands.experts.down,
          {.x = up.out,
           .rows = up.rows,
           .columns = problem.hidden(),
           // An up GEMM with no columns launches nothing, and then the offsets are pending too.
           .only_x_pending = up.columns > 0})),
      out(operands.out),
      addend(operands.addend) {}

}  // namespace moiety::ops
