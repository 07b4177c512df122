#include "src/ops/moe/chunk.h"

#include "kernels/moe/small_batch/plan.h"
#include "src/ops/core/shapes.h"

namespace moiety::ops {
namespace {

// A workspace stays within this if slabs can keep it there. But the down GEMM reads its x once for each. So a
// slab is never smaller than all the rest, nor so narrow that reading x rivals the products.
constexpr size_t kUsualWorkspaceBytes = size_t{384} << 20;
constexpr i64 kNarrowestSlab = 1536;
constexpr i64 kSlabStep = 256;  // whole tiles of every tactic

i64 stride_of(const MoeProblem& problem, i32 columns) {
  return padded_stride(problem.input, columns, kCacheLineBytes);
}

// All but y.
ExpertScratch reserve_inputs(WorkspaceLayout& layout, const MoeProblem& problem, const FeedForward& experts,
                             size_t tokens, size_t rows, bool requantizes) {
  const auto quantized_bytes = [](const Projection& reader, size_t count) {
    return RecodedInput::quantized_bytes(reader, static_cast<i64>(count));
  };
  ExpertScratch scratch{.hidden_stride = stride_of(problem, experts.down.depth()),
                        .y_stride = stride_of(problem, problem.hidden())};
  const size_t hidden_bytes = rows * scratch.hidden_stride * bytes_of(problem.input);
  const bool rounds_hidden = experts.down.static_scale && !requantizes;
  const bool rewrites_x =
      problem.x_codes != DType::none || problem.x_storage != Storage::row_major || experts.up.static_scale;
  scratch.hidden = layout.reserve<std::byte>(requantizes ? 0 : hidden_bytes);
  scratch.recoded_hidden =
      layout.reserve<std::byte>(rounds_hidden ? hidden_bytes : quantized_bytes(experts.down, rows));
  // A copy of x cannot borrow y, which the down GEMM fills while the up GEMM still reads.
  scratch.x = layout.reserve<std::byte>(rewrites_x ? tokens * scratch.y_stride * bytes_of(problem.input)
                                                   : quantized_bytes(experts.up, tokens));
  // Whether a precision is used is not known yet, so a batch-invariant call may first align x and then
  // quantize it.
  const bool needs_both = rewrites_x && problem.x_codes == DType::none && experts.up.precision != DType::none;
  scratch.recoded_x = needs_both ? layout.reserve<std::byte>(quantized_bytes(experts.up, tokens)) : scratch.x;
  scratch.shrunk = {layout.reserve<std::byte>(experts.up.lora.bytes(rows)),
                    layout.reserve<std::byte>(experts.down.lora.bytes(rows))};
  return scratch;
}

UpAndDown<GemmProblem> problems_of(const MoeProblem& problem, const MoeOptions& options,
                                   const FeedForward& experts, i32 rows, Storage x_storage,
                                   Storage preactivation_storage) {
  UpAndDown gemms{
      experts.up.forward({.input = problem.x_type(),
                          .output = problem.input,
                          .activation = experts.activation,
                          .layout = experts.layout,
                          .gather = true,
                          .x_storage = x_storage,
                          .out_storage = problem.saves ? preactivation_storage : Storage::row_major,
                          .expert_activation = experts.expert_activation,
                          .preactivation = problem.saves ? problem.input : DType::none},
                         rows),
      experts.down.forward({.input = problem.input,
                            .output = problem.input,
                            .activation = Activation::identity,
                            .x_storage = Storage::row_major,
                            .out_storage = Storage::row_major},
                           rows)};
  gemms.up.max_sms = gemms.down.max_sms = options.max_sms;
  gemms.up.batch_invariant = gemms.down.batch_invariant = options.batch_invariant;
  return gemms;
}

// `rest` has the up GEMM's x and rows, and what goes with a preactivation.
UpAndDown<GemmParams> params_of(const FeedForward& experts, const FeedForward::Operands& operands,
                                GemmParams rest, const ExpertScratch& scratch, std::byte* workspace) {
  rest.out = {scratch.hidden.in(workspace), scratch.hidden_stride, 1};
  rest.activation = operands.activation;
  rest.expert_activation = operands.expert_activation;
  rest.columns = experts.intermediate();
  return {experts.up.forward(operands.up, rest),
          experts.down.forward(operands.down, {.x = rest.out,
                                               .out = {scratch.y.in(workspace), scratch.y_stride, 1},
                                               .rows = rest.rows,
                                               .columns = experts.hidden(),
                                               // An up GEMM with no columns launches nothing, and then the
                                               // offsets are pending too.
                                               .only_x_pending = rest.columns > 0})};
}

Matrix either(const Matrix& given, const Matrix& own) { return given.data != nullptr ? given : own; }

}  // namespace

ChunkScratch::ChunkScratch(const MoeProblem& problem, i32 chunk_tokens, bool requantizes)
    : slab_columns(problem.hidden()) {
  if (chunk_tokens == 0 || problem.writes_nothing()) return;
  const size_t tokens = chunk_tokens, rows = tokens * problem.top_k;
  const size_t element_bytes = bytes_of(problem.input);

  WorkspaceLayout layout;
  table_bytes = problem.experts.up.table_bytes() + problem.experts.down.table_bytes();
  tables = layout.reserve<std::byte>(table_bytes);
  sort = SortScratch(layout, problem.experts.count(), rows, problem.weight_on_input,
                     problem.routes ? tokens : 0);
  ids = layout.reserve<i32>(problem.routes ? rows : 0);
  weights = layout.reserve<float>(problem.routes ? rows : 0);
  if (problem.has_shared()) {
    gates = layout.reserve<float>(tokens);
    shared = reserve_inputs(layout, problem, problem.shared, tokens, tokens, false);
    shared.y = layout.reserve<std::byte>(
        std::max(tokens * shared.y_stride * element_bytes, OrderedInput::bytes(problem.shared.up, tokens)));
  }
  // A few tokens get the same room whichever pipeline takes them.
  routed = reserve_inputs(layout, problem, problem.experts, tokens, rows,
                          requantizes && chunk_tokens > small_batch::kMaxTokens);

  const size_t rest = layout.bytes(), column_bytes = rows * element_bytes;
  const size_t whole = column_bytes * routed.y_stride;
  const i64 most_slabs =
      std::clamp<i64>((routed.y_stride + kNarrowestSlab / 2) / kNarrowestSlab, 1, kMostSlabs);
  const size_t least = column_bytes * round_up(ceil_div(routed.y_stride, most_slabs), kSlabStep);
  const size_t y_bytes = std::max(
      std::min(whole, std::max({kUsualWorkspaceBytes - std::min(rest, kUsualWorkspaceBytes), rest, least})),
      OrderedInput::bytes(problem.experts.up, rows));
  if (y_bytes < whole) {
    const i64 slabs =
        ceil_div<i64>(problem.hidden(), static_cast<i64>(y_bytes / column_bytes) / kSlabStep * kSlabStep);
    routed.y_stride = round_up(ceil_div<i64>(problem.hidden(), slabs), kSlabStep);
    slab_columns = static_cast<i32>(routed.y_stride);
  }
  WorkspaceLayout adapted = layout;
  if (problem.experts.has_lora() && !problem.saves) {
    const size_t slots = std::min<size_t>(tokens, small_batch::kMaxTokens) * problem.top_k;
    preactivation = adapted.reserve<float>(slots * problem.experts.up.n);
    lora_products = adapted.reserve<float>(slots * greater(problem.experts.up.n, problem.hidden()));
  }
  routed.y = layout.reserve<std::byte>(y_bytes);
  bytes = greater(layout.bytes(), adapted.bytes());
}

ChunkGemms::ChunkGemms(const MoeProblem& problem, const MoeOptions& options, i32 chunk_tokens,
                       Storage x_storage)
    : tokens(chunk_tokens),
      routed(problems_of(problem, options, problem.experts, tokens * problem.top_k, x_storage,
                         problem.preactivation_storage)) {
  routed.up.expected_rows = routed.down.expected_rows = problem.expected_slots(tokens);
  if (problem.has_shared())
    shared = problems_of(problem, options, problem.shared, tokens, x_storage,
                         problem.shared_preactivation_storage);
}

Chunk::Chunk(const MoeProblem& problem, const MoeOperands& operands, const ChunkScratch& scratch,
             std::byte* workspace)
    : slots(operands.slots(problem)),
      route(operands.route),
      routed(params_of(problem.experts, operands.experts,
                       {.x = operands.x,
                        .rows = operands.tokens * problem.top_k,
                        .zero_tail = problem.saves,
                        .preactivation = operands.preactivation},
                       scratch.routed, workspace)),
      out(operands.out),
      tickets(operands.tickets),
      experts(operands.experts),
      adapters(operands.adapters) {
  if (problem.routes) {
    route.tokens = operands.tokens;
    route.ids = either(route.ids, {scratch.ids.in(workspace), problem.top_k, 1});
    route.weights = either(route.weights, {scratch.weights.in(workspace), problem.top_k, 1});
    slots.ids = {route.ids.data, route.ids.row_stride, route.ids.column_stride, DType::int32};
    slots.weights = route.weights;
  }
  if (!problem.has_shared()) return;
  shared =
      params_of(problem.shared, operands.shared,
                {.x = operands.x, .rows = operands.tokens, .preactivation = operands.shared_preactivation},
                scratch.shared, workspace);
  if (problem.x_codes != DType::none) shared.up.x_scales = routed.up.x_scales;
  if (problem.gate != DType::none) {
    gate = {operands.x, operands.gate, either(operands.saved_gate, {scratch.gates.in(workspace), 1, 1}),
            operands.tokens, problem.hidden()};
  }
}

}  // namespace moiety::ops
