#include "src/ops/grouped_gemm.h"

#include "src/ops/offsets.h"
#include "src/ops/shapes.h"
#include "src/ops/workspace.h"

namespace moiety::ops {

std::string_view describe(AlphaSource source) {
  switch (source) {
    case AlphaSource::device: return "on the GPU";
    case AlphaSource::host_value: return "one value on the host";
    case AlphaSource::host_vector: return "a value for each expert on the host";
    default: return "absent";
  }
}

GroupedGemm::GroupedGemm(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend), problem_(problem) {
  GemmProblem shape = problem.gemm;
  shape.max_sms = options.max_sms;
  x_ = RecodedInput(backend, shape, RecodedInput::usual_span(shape.spec.form));
  std::unique_ptr<GemmStep> gemm = backend.gemm(shape, options.tactic);

  size_t block_bytes = 0;
  if (problem.separate_weights) block_bytes += shape.groups * sizeof(Matrix);
  if (problem.alpha_source == AlphaSource::host_vector) block_bytes += shape.groups * sizeof(float);
  if (gemm->wants_tile_counter()) block_bytes += sizeof(u32);
  if (block_bytes > 0) upload_ = add("upload", backend.upload(block_bytes));
  if (x_.needed()) x_.take(add("recode", backend.recode(x_.problem(shape.rows, shape.max_sms))));
  gemm_ = add("gemm", std::move(gemm));

  WorkspaceLayout workspace;
  workspace.reserve<std::byte>(block_bytes);
  x_room_ = workspace.reserve<std::byte>(x_.bytes(shape.rows));
  load({{shape.spec.output, {shape.rows, output_columns(shape.spec.activation, shape.n)}}},
       workspace.bytes());
}

void GroupedGemm::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  check_groups(operands, launch.stream);

  const GemmProblem& shape = problem_.gemm;
  GemmParams params{.x = operands.x,
                    .w = operands.w.experts,
                    .offsets = operands.offsets,
                    .out = operands.out,
                    .bias = operands.bias,
                    .row_bias = operands.row_bias,
                    .row_scale = operands.row_scale,
                    .activation = operands.activation,
                    .rows = operands.rows,
                    .groups = shape.groups,
                    .n = shape.n,
                    .k = shape.k,
                    .columns = output_columns(shape.spec.activation, shape.n),
                    .zero_tail = !shape.spec.accumulate,
                    .w_scales = operands.w.scales,
                    .x_scales = operands.x_scales};
  if (params.rows == 0 || params.columns == 0) return;

  if (problem_.alpha_source == AlphaSource::device) params.alpha = operands.alpha;
  if (problem_.alpha_source == AlphaSource::host_value) {
    params.host_alpha = operands.alpha.load(operands.alpha_type, 0);
  }
  if (upload_ != nullptr) upload(operands, workspace, launch.stream, params);
  x_.run(params, params.rows, x_room_.in(workspace), launch.stream);
  gemm_->run(params, launch.stream);
}

void GroupedGemm::check_groups(const Operands& operands, Stream stream) const {
  const GemmProblem& shape = problem_.gemm;
  const std::vector<i64> ends =
      check_offsets(backend(), problem_.device, operands.offsets, shape.groups, operands.rows, stream);
  const InputScales& scales = operands.x_scales;
  if (scales.swizzled_bytes == 0 || ends.empty()) return;
  const i64 rows = scales.start_of({ends.data(), 1, DType::int64}, operands.rows, shape.groups).padded_row;
  const i64 bytes = rows * scale_layout::Shape::of(0, shape.k, scales.block_columns, false).padded_blocks();
  if (scales.swizzled_bytes < bytes) {
    fail(MOIETY_BAD_VALUE, "x_scale has shape [", scales.swizzled_bytes, "]; expected at least [", bytes,
         "], with the rows of each group padded to a multiple of ", scale_layout::kTileRows);
  }
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] void GroupedGemm::upload(const Operands& operands, std::byte* workspace, Stream stream,
                                           GemmParams& params) const {
  HostBlock block(workspace);
  params.w.table = block.append(operands.w.table);
  if (problem_.alpha_source == AlphaSource::host_vector) {
    params.alpha = {block.end(), 1};
    for (i32 group = 0; group < params.groups; ++group) {
      block.append_one(operands.alpha.load(operands.alpha_type, group));
    }
  }
  if (gemm_->wants_tile_counter()) params.tile_counter = block.append_one(u32{0});
  block.send(*upload_, stream);
}

}  // namespace moiety::ops
