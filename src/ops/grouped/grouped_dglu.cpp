#include "src/ops/grouped/grouped_dglu.h"

#include "src/ops/inputs/offsets.h"

namespace moiety::ops {

GroupedDglu::GroupedDglu(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend), problem_(problem), dy_(problem.device, problem.dy, problem.w.n) {
  const i32 rows = problem.rows, groups = problem.w.experts, columns = out_columns();
  GemmProblem shape = problem.w.backward(problem.spec, rows);
  shape.spec.x_storage = dy_.storage();
  shape.max_sms = options.max_sms;
  w_ = TransposedGemm(backend, shape, options.tactic);
  std::unique_ptr<GemmStep> gemm = backend.gemm(shape, options.tactic);

  size_t block_bytes = upload_bytes(problem.alpha_source, groups) + upload_bytes(problem.beta_source, groups);
  block_bytes += problem.w.table_bytes();
  if (gemm->wants_tile_counter()) block_bytes += w_.launches() * sizeof(u32);
  if (block_bytes > 0) upload_ = add("upload", backend.upload(block_bytes));
  if (dy_.needed()) dy_.take(add("rewrite_dy", dy_.make_step(backend, options.max_sms)));
  if (w_.dequantizes()) w_.take(add("dequantize", backend.dequantize(w_.problem())));
  gemm_ = add("gemm", std::move(gemm));

  WorkspaceLayout workspace;
  workspace.reserve<std::byte>(block_bytes);
  dy_room_ = workspace.reserve<std::byte>(dy_.bytes(rows));
  w_room_ = workspace.reserve<std::byte>(w_.bytes());
  if (shape.spec.gradient.sums_rows) {
    row_sums_ = add("row_sums", backend.row_sums({{}, rows, options.max_sms}));
    row_sum_parts_ = columns > 0 ? gemm_->row_sum_parts() : 0;
    row_sums_room_ = workspace.reserve<float>(static_cast<size_t>(rows) * row_sum_parts_);
  }
  if (problem.sums_columns) {
    const ColumnSumSpec spec = column_sum_spec(shape.spec.output, shape.spec.out_storage, columns);
    column_sums_ = add("column_sums", backend.column_sums({spec, rows, groups, columns, options.max_sms}));
    column_sums_room_ = workspace.reserve<float>(column_sum_scratch_floats(rows, groups, columns));
  }
  load({{shape.spec.output, {rows, columns}}, {DType::fp32, {rows}}, {DType::fp32, {groups, columns}}},
       workspace.bytes());
}

i32 GroupedDglu::out_columns() const {
  return is_gated(problem_.spec.gradient.activation) ? 2 * problem_.w.k : problem_.w.k;
}

void GroupedDglu::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  dy_.check("dy_scale", operands.dy,
            check_offsets(backend(), problem_.device, operands.offsets, problem_.w.experts, operands.rows,
                          launch.stream));
  if (operands.rows > 0 && out_columns() > 0) multiply(operands, workspace, launch.stream);
  sum(operands, workspace, launch.stream);
}

void GroupedDglu::multiply(const Operands& operands, std::byte* workspace, Stream stream) const {
  GemmParams params = problem_.w.backward(operands.w, {.offsets = operands.offsets,
                                                       .out = operands.d_preactivation,
                                                       .alpha = operands.alpha.on_device(),
                                                       .host_alpha = operands.alpha.host_value(),
                                                       .row_scale = operands.row_scale,
                                                       .activation = operands.activation,
                                                       .rows = operands.rows,
                                                       .zero_tail = true,

                                                       .preactivation = operands.preactivation,
                                                       .beta = operands.beta.on_device(),
                                                       .host_beta = operands.beta.host_value(),
                                                       .row_sums = row_sums_in(workspace)});
  if (upload_ != nullptr) upload(operands, workspace, stream, params);
  params.x =
      dy_.of(operands.dy, {params.offsets, params.groups, params.rows}, dy_room_.in(workspace), stream);
  w_.run(*gemm_, params, w_room_.in(workspace), stream);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void GroupedDglu::upload(const Operands& operands, std::byte* workspace, Stream stream,
                                           GemmParams& params) const {
  HostBlock block(workspace);
  params.w.table = w_.append_table(block, operands.w.weights.table);
  params.alpha = operands.alpha.append_to(block, params.groups);
  params.beta = operands.beta.append_to(block, params.groups);
  if (gemm_->wants_tile_counter()) params.tile_counter = w_.append_counters(block);
  block.send(*upload_, stream);
}

void GroupedDglu::sum(const Operands& operands, std::byte* workspace, Stream stream) const {
  const i32 groups = problem_.w.experts;
  if (row_sums_ != nullptr) {
    row_sums_->run({.parts = row_sums_in(workspace),
                    .part_count = row_sum_parts_,
                    .slots = {.tokens = operands.rows, .top_k = 1, .experts = groups},
                    .offsets = operands.offsets,
                    .out = operands.d_row_scale,
                    .output = DType::fp32},
                   stream);
  }
  if (column_sums_ != nullptr) {
    column_sums_->run({.y = operands.d_preactivation,
                       .offsets = operands.offsets,
                       .out = operands.d_bias,
                       .output = DType::fp32,
                       .rows = operands.rows,
                       .groups = groups,
                       .columns = out_columns(),
                       .scratch = column_sums_room_.in(workspace)},
                      stream);
  }
}

}  // namespace moiety::ops
