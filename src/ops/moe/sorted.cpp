#include "src/ops/moe/sorted.h"

#include "src/ops/core/named_tactic.h"
#include "src/ops/routing/combine.h"

namespace moiety::ops {
namespace {

// Which of the sort's counters each launch draws its tiles from. The slabs' follow the first.
enum Counter : u8 { kUp, kSharedUp, kSharedDown, kDown };
static_assert(kDown + kMostSlabs == kTileCounters);

// Points the down GEMM at its recoded rows, if the up GEMM is to write them there.
void requantize_in_up(const ExpertGemms& planned, UpAndDown<GemmParams>& gemms, std::byte* room) {
  if (!planned.up.spec.requantizes) return;
  const recode::Params hidden = planned.hidden.redirect(gemms.down, gemms.down.rows, room);
  gemms.up.out = hidden.out;
  gemms.up.out_scale = hidden.x_scales;
  gemms.up.out_scales = hidden.out_scales;
}

// The down GEMM then waits for all of the up GEMM, so the rows can lie where it will write.
void order_x(const ExpertGemms& planned, UpAndDown<GemmParams>& gemms, Stream stream,
             const SortParams* sort = nullptr) {
  const OrderedInput& x = planned.ordered_x;
  x.run(gemms.up, x.rows_in(static_cast<std::byte*>(gemms.down.out.data)), stream, sort);
}

// A shared expert has another shape than the others, and alone might choose other rows than they do. It gains
// more by joining them.
ExpertGemms shared_like_routed(const Backend& backend, const MoeProblem& problem, const ExpertGemms& routed,
                               const UpAndDown<GemmProblem>& given) {
  FeedForward shared = problem.shared;
  const auto follow = [&](Projection& own, const Projection& theirs, const GemmProblem& gemm) {
    if (theirs.precision != DType::none && !is_narrow(gemm.spec.input)) own.precision = DType::none;
    return gemm.spec.x_zipped ? WeighedRows{} : given.up.rows;
  };
  const UpAndDown weighed_rows{follow(shared.up, problem.experts.up, routed.up),
                               follow(shared.down, problem.experts.down, routed.down)};
  return {backend, shared, given, {}, weighed_rows};
}

Matrix columns_from(i32 first, Matrix matrix, DType type) {
  if (matrix.data != nullptr) matrix.data = matrix.address(type, 0, first);
  return matrix;
}

}  // namespace

SortedPipeline::SortedPipeline(const Backend& backend, const MoeProblem& problem, const MoeOptions& options,
                               const ChunkGemms& gemms)
    : routed_(backend, problem.experts, gemms.routed, {options.up_tactic, options.down_tactic},
              {gemms.tokens, gemms.routed.down.likely_rows()}),
      x_storage_(gemms.routed.up.spec.x_storage) {
  if (problem.weight_on_input) routed_.up.spec.x_scale = DType::fp32;
  routed_.ordered_x.follow_sort(problem.top_k);
  routed_.ordered_hidden.follow_sort(problem.top_k);
  if (!gemms.shared) return;
  ExpertGemms& shared = shared_.emplace(shared_like_routed(backend, problem, routed_, *gemms.shared));
  join_shared(backend, problem, shared);
  shared.up.spec.gather = joins_shared();
}

size_t SortedPipeline::bytes_at_once(const Backend& backend, const MoeProblem& problem,
                                     const MoeOptions& options) {
  const SortedPipeline pipeline(backend, problem, options,
                                {problem, options, problem.tokens, problem.x_storage});
  return ChunkScratch(problem, problem.tokens, pipeline.requantizes()).bytes;
}

void SortedPipeline::join_shared(const Backend& backend, const MoeProblem& problem,
                                 const ExpertGemms& shared) {
  GemmSpec shared_up = shared.up.spec;
  shared_up.x_scale = routed_.up.spec.x_scale;  // which a joined shared expert goes without
  const bool same_x = routed_.x.spec() == shared.x.spec() && !problem.experts.up.static_scale &&
                      !problem.shared.up.static_scale;
  if (!same_x || shared_up != routed_.up.spec || shared.down.spec != routed_.down.spec) return;

  const GemmProblem up = routed_.up.joined_by(shared.up), down = routed_.down.joined_by(shared.down);
  if (!backend.has_tensor_cores_for(up, {}) || !backend.has_tensor_cores_for(down, {})) return;
  routed_.up = up;
  routed_.down = down;
}

void SortedPipeline::add_steps(Steps& steps, const MoeProblem& problem, const MoeOptions& options,
                               const ChunkScratch& scratch, i32 tokens) {
  const Backend& backend = steps.backend();
  const auto add_gemm = [&](const char* name, const GemmProblem& gemm, const char* argument,
                            const std::string& tactic) {
    return steps.add(name, with_tactic(argument, tactic,
                                       [&](std::string_view named) { return backend.gemm(gemm, named); }));
  };
  const auto add_pass = [&](const char* name, RecodedInput& input, i32 rows) {
    input.take(steps.add(name, backend.recode(input.problem(rows, options.max_sms))));
  };
  const auto add_order = [&](const char* name, OrderedInput& input) {
    if (input.needed()) input.take(steps.add(name, backend.reorder(input.problem())));
  };
  const auto add_shrink = [&](const char* name, const Lora& lora, Storage storage) -> const LoraStep* {
    if (!lora.present()) return nullptr;
    return steps.add(name,
                     backend.lora(lora.shrinking(Side::a, {storage, routed_.up.rows, options.max_sms})));
  };

  if (problem.router_experts() > kMostSortRouterExperts)
    route_ = steps.add("route", backend.route({tokens, problem.all_experts, options.max_sms}));
  SortProblem sort{.slots = routed_.up.rows,
                   .experts = problem.experts.count(),
                   .max_sms = options.max_sms,
                   .tokens = tokens,
                   .router_experts = route_ == nullptr ? problem.router_experts() : 0,
                   .gate = problem.gate_spec()};
  if (routed_.x.needed()) sort.recoding = routed_.x.problem(tokens, options.max_sms);
  constexpr const char* kSortNames[2][2] = {{"sort", "recode and sort"},
                                            {"route and sort", "recode, route and sort"}};
  sort_ = steps.add(kSortNames[sort.routes() ? 1 : 0][sort.recoding ? 1 : 0], backend.sort(sort));

  if (shared_ && !joins_shared()) {
    if (shared_->x.needed()) add_pass("shared recode", shared_->x, tokens);
    add_order("shared order", shared_->ordered_x);
    shared_gemms_.up = steps.add("shared up", backend.gemm(shared_->up, {}));
    if (shared_->has_pass_between()) add_pass("shared requantize", shared_->hidden, tokens);
    add_order("shared order activations", shared_->ordered_hidden);
    shared_gemms_.down = steps.add("shared down", backend.gemm(shared_->down, {}));
  }
  shrinks_.up = add_shrink("shrink by lora1.a", problem.experts.up.lora, x_storage_);
  if (shared_ && joins_shared()) add_order("shared order", shared_->ordered_x);
  add_order("order", routed_.ordered_x);
  gemms_.up = add_gemm("up", routed_.up, "up_tactic", options.up_tactic);
  shrinks_.down = add_shrink("shrink by lora2.a", problem.experts.down.lora, Storage::row_major);
  if (routed_.has_pass_between()) add_pass("requantize", routed_.hidden, routed_.down.rows);
  if (shared_ && joins_shared() && shared_->has_pass_between())
    add_pass("shared requantize", shared_->hidden, tokens);
  if (shared_ && joins_shared()) add_order("shared order activations", shared_->ordered_hidden);
  add_order("order activations", routed_.ordered_hidden);
  gemms_.down = add_gemm("down", routed_.down, "down_tactic", options.down_tactic);
  const CombineSpec combine{problem.input, problem.weights, problem.output,
                            combines_vectors(Storage::row_major, problem.out_storage, problem.hidden()),
                            shared_ ? problem.input : DType::none};
  combine_ = steps.add("combine", backend.combine({combine, tokens, scratch.slab_columns, options.max_sms}));
}

void SortedPipeline::run(const MoeProblem& problem, Chunk& chunk, const ChunkScratch& scratch,
                         std::byte* workspace, Stream stream) const {
  auto& [up, down] = chunk.routed;
  const Slots& slots = chunk.slots;
  const Matrix x = up.x;  // as an adapter reads it, whatever the weights want
  SortParams sort = scratch.sort.params(slots, workspace);
  sort.gate = chunk.gate;
  sort.route = chunk.route;
  sort.tickets = chunk.tickets;
  up.offsets = down.offsets = {sort.offsets, 1, DType::int32};
  up.gather = sort.token_of_row;
  up.x_scale = {sort.weight_of_row, 1};
  up.tile_counter = sort.counters + kUp;
  if (overlaps_gemms()) up.progress = down.progress = sort.counters + kTileCounters;
  std::byte* const recoded_hidden = scratch.routed.recoded_hidden.in(workspace);
  requantize_in_up(routed_, chunk.routed, recoded_hidden);
  if (routed_.x.needed())
    sort.recoding = routed_.x.redirect(up, slots.tokens, scratch.routed.recoded_x.in(workspace));
  if (route_ != nullptr) route_->run(chunk.route, stream);
  sort_->run(sort, stream);

  std::byte* const shared_hidden = scratch.shared.recoded_hidden.in(workspace);
  if (shared_) requantize_in_up(*shared_, chunk.shared, shared_hidden);
  if (joins_shared()) {
    chunk.shared.up.x = up.x;
    chunk.shared.up.x_scales = up.x_scales;
    chunk.shared.up.x_factors = up.x_factors;
    if (overlaps_gemms()) chunk.shared.up.progress = chunk.shared.down.progress = up.progress + slots.experts;
    up.shared = &chunk.shared.up;
    down.shared = &chunk.shared.down;
  } else if (shared_) {
    run_shared_apart(*shared_, chunk, scratch.shared, workspace, sort.counters, stream);
  }

  const LoraRun lora1{problem.experts.up.lora,
                      chunk.experts.up.lora,
                      chunk.adapters,
                      sort.token_of_row,
                      up.offsets,
                      up.rows,
                      scratch.routed.shrunk.up.in(workspace),
                      stream};
  const LoraRun lora2{problem.experts.down.lora,
                      chunk.experts.down.lora,
                      chunk.adapters,
                      sort.token_of_row,
                      up.offsets,
                      up.rows,
                      scratch.routed.shrunk.down.in(workspace),
                      stream};
  const LoraParams up_expansion = lora1.shrink(shrinks_.up, Side::a, x, up.gather);
  up.only_x_pending = shrinks_.up != nullptr && up.rows > 0;
  if (shared_ && joins_shared()) order_x(*shared_, chunk.shared, stream);
  order_x(routed_, chunk.routed, stream, &sort);
  gemms_.up->run_adapted(up, up_expansion, stream);
  const LoraParams expansion = lora2.shrink(shrinks_.down, Side::a, down.x, nullptr, down.only_x_pending);
  routed_.hidden.run(down, down.rows, recoded_hidden, stream,
                     slots.experts > 0 ? &sort.offsets[slots.experts - 1] : nullptr);
  if (shared_ && joins_shared()) {
    shared_->hidden.run(chunk.shared.down, slots.tokens, shared_hidden, stream);
    shared_->ordered_hidden.run(chunk.shared.down, chunk.shared.up.out, stream);
  }
  routed_.ordered_hidden.run(down, up.out, stream);
  finish(problem, chunk, sort, expansion, scratch.slab_columns, stream);
}

void SortedPipeline::run_shared_apart(const ExpertGemms& shared, Chunk& chunk, const ExpertScratch& scratch,
                                      std::byte* workspace, u32* counters, Stream stream) const {
  auto& [up, down] = chunk.shared;
  up.tile_counter = counters + kSharedUp;
  down.tile_counter = counters + kSharedDown;
  shared.x.run(up, up.rows, scratch.recoded_x.in(workspace), stream);
  order_x(shared, chunk.shared, stream);
  shared_gemms_.up->run(up, stream);
  shared.hidden.run(down, down.rows, scratch.recoded_hidden.in(workspace), stream);
  shared.ordered_hidden.run(down, up.out, stream);
  shared_gemms_.down->run(down, stream);
}

// The down GEMM and the combine, for each slab of columns.
void SortedPipeline::finish(const MoeProblem& problem, Chunk& chunk, const SortParams& sort,
                            const LoraParams& lora, i32 slab_columns, Stream stream) const {
  GemmParams &down = chunk.routed.down, &shared = chunk.shared.down;
  const Slots& slots = chunk.slots;
  const Matrix y = down.out;
  down.tile_counter = sort.counters + kDown;
  for (i32 first = 0; first < problem.hidden(); first = down.columns, ++down.tile_counter) {
    down.first_column = shared.first_column = first;
    down.columns = shared.columns = first + lesser(slab_columns, problem.hidden() - first);
    down.out = columns_from(-first, y, problem.input);
    gemms_.down->run_adapted(down, lora, stream);
    combine_->run({.y = y,
                   .weights = problem.weight_on_input ? Matrix{} : slots.weights,
                   .out = columns_from(first, chunk.out, problem.output),
                   .rows = {sort.row_of_slot, slots.top_k, 1, DType::int32},
                   .tokens = slots.tokens,
                   .top_k = slots.top_k,
                   .columns = down.columns - first,
                   .y_rows = down.rows,
                   .consumes_y = true,
                   .addend = columns_from(first, shared.out, problem.input),
                   .only_y_pending = down.rows > 0,
                   .addend_weights = chunk.gate.factors},
                  stream);
    down.progress = shared.progress = nullptr;  // the next slab must wait for this combine to have read y
  }
}

}  // namespace moiety::ops
