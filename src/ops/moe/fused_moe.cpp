#include "src/ops/moe/fused_moe.h"

#include "src/ops/core/chunks.h"
#include "src/ops/core/named_tactic.h"
#include "src/ops/core/shapes.h"
#include "src/ops/routing/combine.h"

namespace moiety::ops {
namespace {

// A tactic that is named serves every batch as it is.
std::unique_ptr<GemmStep> make_gemm(const Backend& backend, GemmProblem problem, const char* argument,
                                    const std::string& tactic) {
  if (!tactic.empty()) problem.batch_invariant = false;
  return with_tactic(argument, tactic, [&](std::string_view named) { return backend.gemm(problem, named); });
}

// It takes both GEMMs or neither.
bool takes_small_batch(const Backend& backend, const SmallBatchProblem& up, const SmallBatchProblem& down,
                       const FusedMoe::Options& options) {
  const bool named = options.up_tactic == kSmallBatchTactic || options.down_tactic == kSmallBatchTactic;
  if (up.gemm.spec.preactivation != DType::none) {
    if (!named) return false;
    fail(MOIETY_BAD_VALUE, "tactic '", kSmallBatchTactic,
         "' cannot run this problem: it saves nothing for a backward pass");
  }
  for (const std::string* tactic : {&options.up_tactic, &options.down_tactic}) {
    if (tactic->empty() || *tactic == kSmallBatchTactic) continue;
    if (!named) return false;
    fail(MOIETY_BAD_VALUE, "the tactics are '", options.up_tactic, "' and '", options.down_tactic,
         "'; expected '", kSmallBatchTactic, "' for both GEMMs or for neither");
  }
  double seconds_saved = 0;
  for (const SmallBatchVerdict& verdict : {backend.judge(up), backend.judge(down)}) {
    seconds_saved += verdict.seconds_saved;
    if (verdict.refused.empty()) continue;
    if (!named) return false;
    fail(MOIETY_BAD_VALUE, "tactic '", kSmallBatchTactic, "' cannot run this problem: it ", verdict.refused);
  }
  return named || seconds_saved > 0;
}

}  // namespace

FusedMoe::Scratch::Scratch(const Problem& problem, i32 chunk_tokens)
    : tokens(chunk_tokens),
      intermediate(output_columns(problem.activation, problem.w1_rows)),
      hidden_stride(padded_stride(problem.input, intermediate, kCacheLineBytes)),
      y_stride(padded_stride(problem.input, problem.hidden, kCacheLineBytes)) {
  if (tokens == 0 || (problem.hidden == 0 && !problem.saves)) return;
  if (problem.separate_w1) table_bytes += problem.experts * sizeof(Matrix);
  if (problem.separate_w2) table_bytes += problem.experts * sizeof(Matrix);
  const size_t rows = static_cast<size_t>(tokens) * problem.top_k;

  WorkspaceLayout layout;
  tables = layout.reserve<std::byte>(table_bytes);
  sort = SortScratch(layout, problem.experts, rows, problem.weight_on_input);
  hidden = layout.reserve<std::byte>(rows * hidden_stride * bytes_of(problem.input));
  fp8_hidden = layout.reserve<std::byte>(
      problem.w2_form.is_fp8() ? RecodedInput::fp8_bytes(static_cast<i64>(rows), intermediate) : 0);
  const size_t row_bytes = y_stride * bytes_of(problem.input);
  // A copy of x cannot borrow y, which the down GEMM fills while the up GEMM still reads.
  if (problem.x_codes != DType::none || problem.x_storage != Storage::row_major) {
    x = layout.reserve<std::byte>(tokens * row_bytes);
  } else {
    x = layout.reserve<std::byte>(problem.w1_form.is_fp8() ? RecodedInput::fp8_bytes(tokens, problem.hidden)
                                                           : 0);
  }
  y = layout.reserve<std::byte>(rows * row_bytes);
  bytes = layout.bytes();
}

i32 FusedMoe::chunk_tokens(const Problem& problem, size_t max_workspace_bytes) {
  const auto bytes_for = [&](i32 tokens) { return Scratch(problem, tokens).bytes; };
  if (!problem.saves) return fitting_tokens(problem.tokens, max_workspace_bytes, bytes_for);
  if (max_workspace_bytes > 0 && bytes_for(problem.tokens) > max_workspace_bytes) {
    fail(MOIETY_BAD_VALUE, "max_workspace_bytes is ", max_workspace_bytes, "; expected at least ",
         bytes_for(problem.tokens),
         ", since a call that saves for a backward pass takes all its tokens at once");
  }
  return problem.tokens;
}

FusedMoe::FusedMoe(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      scratch_(problem, chunk_tokens(problem, options.max_workspace_bytes)),
      x_{problem.input, problem.hidden} {
  if (scratch_.table_bytes > 0) upload_ = add("upload", backend.upload(scratch_.table_bytes));
  // Quantizing x aligns it as well.
  if (problem.x_codes == DType::none && !problem.w1_form.is_fp8() &&
      AlignedInput::needs_copy(problem.x_storage, options.batch_invariant))
    x_.copy = add("copy", backend.spread(x_.problem(scratch_.tokens, options.max_sms)));

  const auto gemm = [&](const GemmSpec& spec, i32 n, i32 k) {
    return GemmProblem{spec,
                       scratch_.tokens * problem.top_k,
                       problem.experts,
                       n,
                       k,
                       options.max_sms,
                       options.batch_invariant};
  };
  const GemmProblem up =
      gemm({.input = problem.x_type(),
            .output = problem.input,
            .bias = problem.bias1,
            .activation = problem.activation,
            .layout = problem.layout,
            .gather = true,
            .x_storage = x_.copy != nullptr ? Storage::row_major : problem.x_storage,
            .w_storage = problem.w1_storage,
            .out_storage = problem.saves ? problem.preactivation_storage : Storage::row_major,
            .expert_activation = problem.expert_activation,
            .codes = problem.w1_codes,
            .form = problem.w1_form,
            .x_scales = problem.x_scales,
            .fast_accumulation = problem.fast_accumulation && problem.w1_form.is_fp8(),
            .preactivation = problem.saves ? problem.input : DType::none},
           problem.w1_rows, problem.hidden);
  const GemmProblem down = gemm({.input = problem.input,
                                 .output = problem.input,
                                 .bias = problem.bias2,
                                 .activation = Activation::identity,
                                 .x_storage = Storage::row_major,
                                 .w_storage = problem.w2_storage,
                                 .out_storage = Storage::row_major,
                                 .codes = problem.w2_codes,
                                 .form = problem.w2_form,
                                 .fast_accumulation = problem.fast_accumulation && problem.w2_form.is_fp8()},
                                problem.hidden, scratch_.intermediate);
  const SmallBatchProblem small_up{up, scratch_.tokens};
  SmallBatchProblem small_down{down, scratch_.tokens};
  small_down.gemm.spec.output = problem.output;  // it also combines
  if (takes_small_batch(backend, small_up, small_down, options)) {
    small_up_ = add("up", backend.small_batch(small_up));
    small_down_ = add("down", backend.small_batch(small_down));
  } else {
    add_sorted_steps(up, down, options);
  }

  const i64 chunks = problem.tokens == 0 ? 1 : ceil_div<i64>(problem.tokens, scratch_.tokens);
  std::vector<Output> outputs{{problem.output, {problem.tokens, problem.hidden}}};
  if (problem.saves) outputs.push_back({problem.input, {up.rows, problem.w1_rows}});
  load(std::move(outputs), scratch_.bytes, static_cast<i32>(chunks));
}

void FusedMoe::add_sorted_steps(GemmProblem up, GemmProblem down, const Options& options) {
  const Problem& p = problem_;
  if (p.weight_on_input) up.spec.x_scale = DType::fp32;
  const CombineSpec combine{p.input, p.weights, p.output,
                            combines_vectors(Storage::row_major, p.out_storage, p.hidden), p.addend};
  // The activations are scaled in blocks, which an epilogue can do, unless that would rule out fast sums.
  const bool by_row = p.fast_accumulation && !p.static_hidden_scale;
  recoded_x_ = RecodedInput(backend(), up, RecodedInput::usual_span(p.w1_form));
  recoded_hidden_ = RecodedInput(
      backend(), down, p.fast_accumulation ? RecodedInput::usual_span(p.w2_form) : ScaleSpan::block);
  up.spec.requantizes =
      recoded_hidden_.needed() && !p.saves && !(by_row && recoded_hidden_.spec().span == ScaleSpan::row);
  up_requantizes_ = up.spec.requantizes =
      up.spec.requantizes && backend().has_tensor_cores_for(up, options.up_tactic);

  SortProblem sort{up.rows, p.experts, options.max_sms};
  if (recoded_x_.needed()) sort.recoding = recoded_x_.problem(scratch_.tokens, options.max_sms);
  sort_ = add(sort.recoding ? "recode and sort" : "sort", backend().sort(sort));
  up_ = add("up", make_gemm(backend(), up, "up_tactic", options.up_tactic));
  if (recoded_hidden_.needed() && !up_requantizes_)
    recoded_hidden_.take(
        add("requantize", backend().recode(recoded_hidden_.problem(down.rows, options.max_sms))));
  // They must follow each other. Under a cap, their blocks together would be too many.
  overlaps_gemms_ =
      options.max_sms == 0 && up_requantizes_ == recoded_hidden_.needed() && scratch_.intermediate > 0;
  down_ = add("down", make_gemm(backend(), down, "down_tactic", options.down_tactic));
  combine_ = add("combine", backend().combine({combine, scratch_.tokens, p.hidden, options.max_sms}));
}

// A chunk reads its tokens of x before it writes the same tokens of out, which is why out may be x.
void FusedMoe::run(Operands operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  if (operands.tokens == 0 || (problem_.hidden == 0 && !problem_.saves)) return;
  if (upload_ != nullptr) upload_tables(operands.w1, operands.w2, workspace, launch.stream);
  for (i32 first = 0; first < operands.tokens;) {
    const i32 tokens = lesser(scratch_.tokens, operands.tokens - first);
    Chunk chunk = chunk_of(operands, first, tokens, workspace);
    chunk.up.x = x_.of(chunk.up.x, tokens, scratch_.x.in(workspace), launch.stream);
    small_up_ != nullptr ? run_small_batch(chunk, launch.stream)
                         : run_sorted(chunk, workspace, launch.stream);
    first += tokens;
  }
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void FusedMoe::upload_tables(Weights& w1, Weights& w2, std::byte* workspace,
                                               Stream stream) const {
  HostBlock block(scratch_.tables.in(workspace));
  w1.experts.table = block.append(w1.table);
  w2.experts.table = block.append(w2.table);
  block.send(*upload_, stream);
}

Slots FusedMoe::slots_of(const Problem& p, const Operands& operands, i32 first, i32 tokens) {
  return {.ids = rows_from(first, operands.ids, operands.ids.type),
          .weights = rows_from(first, operands.weights, p.weights),
          .weights_type = p.weights,
          .expert_map = operands.expert_map,
          .map_size = operands.map_size,
          .first_expert = operands.first_expert,
          .tokens = tokens,
          .top_k = p.top_k,
          .experts = p.experts};
}

FusedMoe::Chunk FusedMoe::chunk_of(const Operands& operands, i32 first, i32 tokens,
                                   std::byte* workspace) const {
  const Problem& p = problem_;
  const Matrix hidden{scratch_.hidden.in(workspace), scratch_.hidden_stride, 1};
  InputScales x_scales = operands.x_scales;
  x_scales.values = rows_from(first, x_scales.values, x_scales.type);
  return {.slots = slots_of(p, operands, first, tokens),
          .up = {.x = rows_from(first, operands.x, p.x_type()),
                 .w = operands.w1.experts,
                 .out = hidden,
                 .bias = operands.bias1,
                 .activation = operands.activation,
                 .expert_activation = operands.expert_activation,
                 .rows = tokens * p.top_k,
                 .groups = p.experts,
                 .n = p.w1_rows,
                 .k = p.hidden,
                 .columns = scratch_.intermediate,
                 .zero_tail = p.saves,
                 .w_scales = operands.w1.scales,
                 .x_scales = x_scales,
                 .preactivation = operands.preactivation},
          .down = {.x = hidden,
                   .w = operands.w2.experts,
                   .bias = operands.bias2,
                   .rows = tokens * p.top_k,
                   .groups = p.experts,
                   .n = p.hidden,
                   .k = scratch_.intermediate,
                   .columns = p.hidden,
                   // An up GEMM with no columns launches nothing, and then the offsets are pending too.
                   .only_x_pending = scratch_.intermediate > 0,
                   .w_scales = operands.w2.scales,
                   .x_scales = operands.hidden_scale},
          .out = rows_from(first, operands.out, p.output),
          .addend = rows_from(first, operands.addend, p.addend)};
}

void FusedMoe::run_small_batch(Chunk& chunk, Stream stream) const {
  chunk.down.out = chunk.out;
  SmallBatchParams up{chunk.up, chunk.slots};
  SmallBatchParams down{chunk.down, chunk.slots, chunk.addend, problem_.addend};
  (problem_.weight_on_input ? down : up).slots.weights = {};
  small_up_->run(up, stream);
  small_down_->run(down, stream);
}

void FusedMoe::run_sorted(Chunk& chunk, std::byte* workspace, Stream stream) const {
  auto& [slots, up, down, out, addend] = chunk;
  SortParams sort = scratch_.sort.params(slots, workspace);
  up.offsets = down.offsets = {sort.offsets, 1, DType::int32};
  up.gather = sort.token_of_row;
  up.x_scale = {sort.weight_of_row, 1};
  up.tile_counter = sort.counters;
  down.tile_counter = sort.counters + 1;
  if (overlaps_gemms_) up.progress = down.progress = sort.counters + kTileCounters;
  down.out = {scratch_.y.in(workspace), scratch_.y_stride, 1};

  if (up_requantizes_) {
    const recode::Params hidden =
        recoded_hidden_.redirect(down, down.rows, scratch_.fp8_hidden.in(workspace));
    up.out = hidden.out;
    up.out_scale = hidden.x_scales;
    up.out_scales = hidden.out_scales;
  }

  if (recoded_x_.needed()) sort.recoding = recoded_x_.redirect(up, slots.tokens, scratch_.x.in(workspace));
  sort_->run(sort, stream);
  up_->run(up, stream);
  recoded_hidden_.run(down, down.rows, scratch_.fp8_hidden.in(workspace), stream,
                      slots.experts > 0 ? &sort.offsets[slots.experts - 1] : nullptr);
  down_->run(down, stream);
  combine_->run({.y = down.out,
                 .weights = problem_.weight_on_input ? Matrix{} : slots.weights,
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
