#include "src/ops/moe/batched.h"

#include "src/ops/core/named_tactic.h"
#include "src/ops/core/shapes.h"

namespace moiety::ops {
namespace {

// Dispatchers leave room for far more rows than come. The tiles that suit this many cost little more than the
// smallest for a few rows, and read the weights half as often for many.
constexpr i32 kUsualRows = 32;

Matrix rows_in(std::byte* room, DType type, i32 columns) {
  return {room, padded_stride(type, columns, kCacheLineBytes), 1};
}

Experts by_expert(const Matrix& rows, i32 capacity) { return {rows, capacity * rows.row_stride}; }

// Points `gemm` at rows in `room`, and returns what would write its x there.
FilledRowsParams redirect(const RecodedInput& input, GemmParams& gemm, std::byte* room) {
  const recode::Params rows = input.redirect(gemm, gemm.rows, room);
  return {.groups = gemm.grouping(),
          .columns = rows.columns,
          .from = by_expert(rows.x, gemm.capacity),
          .to = by_expert(rows.out, gemm.capacity),
          .scales = {rows.x_scales},
          .to_scales = rows.out_scales,
          .to_factors = rows.out_factors};
}

bool is_aligned(DType type, const Experts& rows) {
  const auto keeps_vectors = [&](i64 stride) { return stride * bytes_of(type) % kVectorBytes == 0; };
  return reinterpret_cast<uintptr_t>(rows.first.data) % kVectorBytes == 0 && rows.first.column_stride == 1 &&
         keeps_vectors(rows.first.row_stride) && keeps_vectors(rows.expert_stride);
}

}  // namespace

BatchedMoe::BatchedMoe(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend), problem_(problem) {
  add_steps(options);
  load({{problem.output, {problem.experts.count(), problem.capacity, problem.experts.hidden()}}},
       divide_workspace());
}

void BatchedMoe::add_steps(const Options& options) {
  const FeedForward& experts = problem_.experts;
  const i32 rows = problem_.rows();
  const i32 expected_rows =
      experts.count() *
      lesser(options.expected_rows > 0 ? options.expected_rows : kUsualRows, problem_.capacity);
  const auto gemm_of = [&](const Projection& w, GemmSpec spec) {
    spec.x_storage = spec.out_storage = Storage::row_major;
    GemmProblem gemm = w.forward(spec, rows);
    gemm.max_sms = options.max_sms;
    gemm.batch_invariant = options.batch_invariant;
    gemm.expected_rows = expected_rows;
    return gemm;
  };
  const GemmProblem given_up = gemm_of(experts.up, {.input = problem_.x,
                                                    .output = problem_.activations,
                                                    .activation = experts.activation,
                                                    .layout = experts.layout,
                                                    .expert_activation = experts.expert_activation,
                                                    .up_from_counts = true});
  const GemmProblem given_down =
      gemm_of(experts.down, {.input = problem_.activations, .output = problem_.output});

  const ExpertGemms gemms(backend(), experts, {given_up, given_down},
                          {options.up_tactic, options.down_tactic}, {expected_rows, expected_rows});
  x_ = gemms.x;
  hidden_ = gemms.hidden;
  ordered_x_ = gemms.ordered_x;
  ordered_hidden_ = gemms.ordered_hidden;
  if (is_narrow(problem_.x)) x_.insist(gemms.up);
  up_requantizes_ = gemms.up.spec.requantizes;
  overlaps_gemms_ = gemms.overlap();

  const auto add_pass = [&](const char* name, const recode::Spec& spec, i32 columns, i32 likely_rows) {
    return add(name, backend().filled_rows({spec, rows, likely_rows, columns, options.max_sms}));
  };
  const auto add_gemm = [&](const char* name, const GemmProblem& gemm, const char* argument,
                            const std::string& tactic) {
    return add(name, with_tactic(argument, tactic,
                                 [&](std::string_view named) { return backend().gemm(gemm, named); }));
  };
  if (table_bytes() > 0) upload_ = add("upload", backend().upload(table_bytes()));
  if (x_.needed()) {
    recode::Spec spec = x_.spec();
    spec.vectorized = spec.vectorized && problem_.x_storage == Storage::row_major;
    prepare_ = add_pass("recode", spec, experts.hidden(), expected_rows);
  } else {
    prepare_ = add_pass(copies_x() ? "copy" : "reset", {}, copies_x() ? experts.hidden() : 0, expected_rows);
  }
  if (ordered_x_.needed()) ordered_x_.take(add("order", backend().reorder(ordered_x_.problem())));
  up_ = add_gemm("up", gemms.up, "up_tactic", options.up_tactic);
  if (gemms.has_pass_between())
    requantize_ = add_pass("requantize", hidden_.spec(), experts.intermediate(), expected_rows);
  if (ordered_hidden_.needed())
    ordered_hidden_.take(add("order activations", backend().reorder(ordered_hidden_.problem())));
  down_ = add_gemm("down", gemms.down, "down_tactic", options.down_tactic);
  if (copies_out() || problem_.zeroes_unfilled) {
    finish_ = add_pass(copies_out() ? "copy out" : "zero", {}, experts.hidden(),
                       problem_.zeroes_unfilled ? rows : expected_rows);
  }
}

size_t BatchedMoe::divide_workspace() {
  const FeedForward& experts = problem_.experts;
  const i32 rows = problem_.rows();
  if (rows == 0 || experts.hidden() == 0) return 0;
  WorkspaceLayout layout;
  const auto reserve_rows = [&](bool needed, DType type, i32 columns) {
    const size_t row_bytes = padded_stride(type, columns, kCacheLineBytes) * bytes_of(type);
    return layout.reserve<std::byte>(needed ? rows * row_bytes : 0);
  };
  tables_ = layout.reserve<std::byte>(table_bytes());
  counters_ = layout.reserve<u32>(sort_counters(experts.count()));
  x_room_ = x_.needed() ? layout.reserve<std::byte>(x_.bytes(rows))
                        : reserve_rows(copies_x(), problem_.x, experts.hidden());
  ordered_x_room_ = layout.reserve<std::byte>(OrderedInput::bytes(experts.up, rows));
  hidden_room_ = reserve_rows(!up_requantizes_, problem_.activations, experts.down.depth());
  recoded_hidden_room_ = layout.reserve<std::byte>(hidden_.bytes(rows));
  out_room_ = reserve_rows(copies_out(), problem_.output, experts.hidden());
  return layout.bytes();
}

// The down GEMM writes a group's rows only once the up GEMM has read them, which is why out may be x.
void BatchedMoe::run(Operands operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  const FeedForward& experts = problem_.experts;
  const i32 rows = experts.count() * operands.capacity;
  if (rows == 0 || experts.hidden() == 0) return;
  if (upload_ != nullptr) upload_tables(operands.experts, workspace, launch.stream);

  u32* const counters = counters_.in(workspace);
  u32* const progress = overlaps_gemms_ ? counters + kTileCounters : nullptr;
  GemmParams up = experts.up.forward(
      operands.experts.up,
      {.x = operands.x.first,
       .offsets = operands.counts,
       .out = rows_in(hidden_room_.in(workspace), problem_.activations, experts.down.depth()),
       .activation = operands.experts.activation,
       .expert_activation = operands.experts.expert_activation,
       .rows = rows,
       .columns = experts.intermediate(),
       .tile_counter = counters,
       .progress = progress,
       .capacity = operands.capacity});
  GemmParams down = experts.down.forward(
      operands.experts.down,
      {.x = up.out,
       .offsets = operands.counts,
       .out = copies_out() ? rows_in(out_room_.in(workspace), problem_.output, experts.hidden())
                           : operands.out.first,
       .rows = rows,
       .columns = experts.hidden(),
       // An up GEMM with no columns launches nothing, and then the counts are pending too.
       .only_x_pending = up.columns > 0,
       .tile_counter = counters + 1,
       .progress = progress,
       .capacity = operands.capacity});

  const FilledRowsParams hidden =
      hidden_.needed() ? redirect(hidden_, down, recoded_hidden_room_.in(workspace)) : FilledRowsParams{};
  if (up_requantizes_) {
    up.out = hidden.to.first;
    up.out_scale = hidden.scales.first;
    up.out_scales = hidden.to_scales;
  }

  prepare(operands, up, workspace, launch.stream);
  ordered_x_.run(up, ordered_x_.rows_in(ordered_x_room_.in(workspace)), launch.stream);
  up_->run(up, launch.stream);
  if (requantize_ != nullptr) requantize_->run(hidden, launch.stream);
  ordered_hidden_.run(down, up.out, launch.stream);
  down_->run(down, launch.stream);
  if (finish_ != nullptr) finish(operands, down, launch.stream);
}

void BatchedMoe::prepare(const Operands& operands, GemmParams& up, std::byte* workspace,
                         Stream stream) const {
  FilledRowsParams pass{.groups = up.grouping()};
  if (x_.needed()) {
    pass = redirect(x_, up, x_room_.in(workspace));
    pass.scales.expert_stride = operands.x_scale_stride;
  } else if (copies_x()) {
    up.x = rows_in(x_room_.in(workspace), problem_.x, up.k);
    pass.columns = up.k;
    pass.to = by_expert(up.x, up.capacity);
    pass.type = problem_.x;
    pass.vectorized = is_aligned(problem_.x, operands.x);
  }
  pass.from = operands.x;
  pass.counters = counters_.in(workspace);
  pass.counter_count = sort_counters(up.groups);
  prepare_->run(pass, stream);
}

void BatchedMoe::finish(const Operands& operands, const GemmParams& down, Stream stream) const {
  finish_->run({.groups = down.grouping(),
                .columns = down.columns,
                .from = copies_out() ? by_expert(down.out, down.capacity) : Experts{},
                .to = operands.out,
                .type = problem_.output,
                .vectorized = is_aligned(problem_.output, operands.out),
                .zeroes_unfilled = problem_.zeroes_unfilled},
               stream);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void BatchedMoe::upload_tables(FeedForward::Operands& experts, std::byte* workspace,
                                                 Stream stream) const {
  HostBlock block(tables_.in(workspace));
  experts.up.append_table_to(block);
  experts.down.append_table_to(block);
  block.send(*upload_, stream);
}

}  // namespace moiety::ops
