#include "src/ops/grouped/grouped_gemm.h"

#include "src/ops/core/shapes.h"
#include "src/ops/core/workspace.h"
#include "src/ops/inputs/offsets.h"

namespace moiety::ops {

GroupedGemm::GroupedGemm(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend), problem_(problem) {
  GemmProblem shape = problem.w.forward(problem.spec, problem.rows);
  shape.max_sms = options.max_sms;
  fp8_ = Fp8Weights(backend, problem.w, Pass::forward, shape, shape.rows, options.tactic);
  fp8_.add_step(steps(), "quantize w");
  shape = fp8_.in(shape);
  const Projection& w = fp8_.used() ? fp8_.projection() : problem.w;
  x_ = RecodedInput(backend, w, shape, RecodedInput::usual_span(w), options.tactic, shape.rows);
  ordered_x_ = OrderedInput(backend, w, shape);
  std::unique_ptr<GemmStep> gemm = backend.gemm(shape, options.tactic);

  size_t block_bytes = w.table_bytes() + upload_bytes(problem.alpha_source, shape.groups);
  if (gemm->wants_tile_counter()) block_bytes += sizeof(u32);
  if (block_bytes > 0) upload_ = add("upload", backend.upload(block_bytes));
  if (const Lora& lora = problem.w.lora; lora.present()) {
    shrink_ = add("shrink by lora.a",
                  backend.lora(lora.shrinking(Side::a, {problem.spec.x_storage, shape.rows, shape.max_sms})));
  }
  if (x_.needed()) x_.take(add("recode", backend.recode(x_.problem(shape.rows, shape.max_sms))));
  if (ordered_x_.needed()) ordered_x_.take(add("order", backend.reorder(ordered_x_.problem())));
  gemm_ = add("gemm", std::move(gemm));

  WorkspaceLayout workspace;
  workspace.reserve<std::byte>(block_bytes);
  fp8_room_ = workspace.reserve<std::byte>(fp8_.bytes());
  x_room_ = workspace.reserve<std::byte>(x_.bytes(shape.rows));
  ordered_x_room_ = workspace.reserve<std::byte>(OrderedInput::bytes(problem.w, shape.rows));
  shrunk_ = workspace.reserve<std::byte>(problem.w.lora.bytes(shape.rows));
  std::vector<Output> outputs{{shape.spec.output, {shape.rows, shape.columns()}}};
  if (shape.spec.preactivation != DType::none)
    outputs.push_back({shape.spec.preactivation, {shape.rows, shape.n}});
  load(std::move(outputs), workspace.bytes());
}

void GroupedGemm::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  const Projection& w = problem_.w;
  const std::vector<i64> ends =
      check_offsets(backend(), problem_.device, operands.offsets, w.experts, operands.rows, launch.stream);
  if (const InputScales& x_scales = operands.w.input_scales; x_scales.swizzled_bytes > 0)
    check_flat_scales("x_scale", x_scales, false, w.k, ends);

  GemmParams params = w.forward(operands.w, {.x = operands.x,
                                             .offsets = operands.offsets,
                                             .out = operands.out,
                                             .alpha = operands.alpha.on_device(),
                                             .host_alpha = operands.alpha.host_value(),
                                             .row_bias = operands.row_bias,
                                             .row_scale = operands.row_scale,
                                             .activation = operands.activation,
                                             .rows = operands.rows,
                                             .columns = output_columns(problem_.spec.activation, w.n),
                                             .zero_tail = !problem_.spec.accumulate,
                                             .preactivation = operands.preactivation});
  if (params.rows == 0 || params.columns == 0) return;

  if (fp8_.used()) fp8_.redirect(params, operands.w, fp8_room_.in(workspace), launch.stream);
  if (upload_ != nullptr) upload(operands, workspace, launch.stream, params);
  const LoraRun lora{w.lora,         operands.w.lora, operands.adapters,     nullptr,
                     params.offsets, params.rows,     shrunk_.in(workspace), launch.stream};
  const LoraParams expansion = lora.shrink(shrink_, Side::a, params.x);
  x_.run(params, params.rows, x_room_.in(workspace), launch.stream);
  ordered_x_.run(params, ordered_x_.rows_in(ordered_x_room_.in(workspace)), launch.stream);
  gemm_->run_adapted(params, expansion, launch.stream);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void GroupedGemm::upload(const Operands& operands, std::byte* workspace, Stream stream,
                                           GemmParams& params) const {
  HostBlock block(workspace);
  if (!fp8_.used()) params.w.table = block.append(operands.w.weights.table);
  params.alpha = operands.alpha.append_to(block, params.groups);
  if (gemm_->wants_tile_counter()) params.tile_counter = block.append_one(u32{0});
  block.send(*upload_, stream);
}

}  // namespace moiety::ops
