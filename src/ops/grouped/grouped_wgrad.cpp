#include "src/ops/grouped/grouped_wgrad.h"

#include "src/ops/inputs/offsets.h"

namespace moiety::ops {
namespace {

// For the operands as they are given.
WgradProblem block_scaled(const GroupedWgrad::Problem& problem, int max_sms) {
  const WgradSpec spec{.input = problem.dy.type,
                       .output = problem.output,
                       .accumulate = problem.accumulate,
                       .dy_storage = problem.dy.storage,
                       .x_storage = problem.x.storage,
                       .out_storage = problem.out_storage,
                       .x_codes = problem.x.type};
  return {spec, problem.rows, problem.groups, problem.n, problem.k, max_sms};
}

void require_e8m0(const char* name, const InputScales& scales) {
  if (scales.type == DType::e8m0) return;
  fail(MOIETY_BAD_VALUE, name, " has dtype ", describe(scales.type),
       ", but held powers of two when planning; expected the planned arguments, with other data or fewer "
       "rows");
}

}  // namespace

GroupedWgrad::GroupedWgrad(const Backend& backend, const Problem& problem, const Options& options)
    : Plan(kName, backend),
      problem_(problem),
      is_block_scaled_(problem.dy.is_columnwise_mxfp8() && problem.x.is_columnwise_mxfp8() &&
                       backend.takes_block_scaled(block_scaled(problem, options.max_sms), options.tactic)),
      dy_(problem.device, problem.dy, problem.n, is_block_scaled_),
      x_(problem.device, problem.x, problem.k, is_block_scaled_) {
  WgradProblem step = block_scaled(problem, options.max_sms);
  if (!is_block_scaled_) {
    step.spec.input = problem.dy.plain_type();
    step.spec.x_codes = DType::none;
    step.spec.dy_storage = dy_.storage();
    step.spec.x_storage = x_.storage();
  }

  const size_t table_bytes = problem.separate_out ? problem.groups * sizeof(Matrix) : 0;
  if (table_bytes > 0) upload_ = add("upload", backend.upload(table_bytes));
  if (dy_.needed()) dy_.take(add("rewrite_dy", dy_.make_step(backend, options.max_sms)));
  if (x_.needed()) x_.take(add("rewrite_x", x_.make_step(backend, options.max_sms)));
  wgrad_ = WgradProduct(backend, step, problem.may_quantize, options.tactic);
  wgrad_.add_steps(steps(), {"wgrad", "quantize dy", "quantize x"}, options.tactic);

  WorkspaceLayout workspace;
  workspace.reserve<std::byte>(table_bytes);
  dy_room_ = workspace.reserve<std::byte>(dy_.bytes(problem.rows));
  x_room_ = workspace.reserve<std::byte>(x_.bytes(problem.rows));
  scratch_ = workspace.reserve<std::byte>(wgrad_.bytes());
  load({{problem.output, {problem.groups, problem.n, problem.k}}}, workspace.bytes());
}

void GroupedWgrad::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  const Groups groups{operands.offsets, problem_.groups, operands.rows};
  const std::vector<i64> ends =
      check_offsets(backend(), problem_.device, groups.source, groups.count, groups.rows, launch.stream);
  dy_.check("dy_scale", operands.dy, ends);
  x_.check("x_scale", operands.x, ends);
  if (is_block_scaled_) {
    require_e8m0("dy_scale", operands.dy.scales);
    require_e8m0("x_scale", operands.x.scales);
  }
  if (groups.count == 0 || problem_.n == 0 || problem_.k == 0) return;

  Experts out = operands.out.experts;
  if (upload_ != nullptr) out.table = upload(operands.out.table, workspace, launch.stream);
  wgrad_.run({.dy = dy_.of(operands.dy, groups, dy_room_.in(workspace), launch.stream),
              .x = x_.of(operands.x, groups, x_room_.in(workspace), launch.stream),
              .offsets = groups.source,
              .out = out,
              .rows = groups.rows,
              .groups = groups.count,
              .n = problem_.n,
              .k = problem_.k,
              .scratch = scratch_.in(workspace),
              .dy_scales = operands.dy.scales,
              .x_scales = operands.x.scales,
              .swizzled = operands.dy.swizzled},
             launch.stream);
}

// Out of line, so that only the calls that upload take a HostBlock's worth of stack.
[[gnu::noinline]] const Matrix* GroupedWgrad::upload(std::span<const Matrix> table, std::byte* workspace,
                                                     Stream stream) const {
  HostBlock block(workspace);
  const Matrix* const uploaded = block.append(table);
  block.send(*upload_, stream);
  return uploaded;
}

}  // namespace moiety::ops
