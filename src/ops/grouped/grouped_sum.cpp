#include "src/ops/grouped/grouped_sum.h"

#include "src/ops/core/workspace.h"
#include "src/ops/inputs/offsets.h"

namespace moiety::ops {

GroupedSum::GroupedSum(const Backend& backend, const Problem& problem, Options options)
    : Plan(kName, backend), problem_(problem) {
  const auto& [device, rows, groups, columns, input, output, storage] = problem;
  sum_ = add("sum", backend.column_sums(
                        {column_sum_spec(input, storage, columns), rows, groups, columns, options.max_sms}));
  WorkspaceLayout workspace;
  workspace.reserve<float>(column_sum_scratch_floats(rows, groups, columns));
  load({{output, {groups, columns}}}, workspace.bytes());
}

void GroupedSum::run(Operands operands, const moiety_launch& launch) const {
  operands.scratch = reinterpret_cast<float*>(workspace_base(launch, workspace_bytes()));
  check_offsets(backend(), problem_.device, operands.offsets, operands.groups, operands.rows, launch.stream);
  sum_->run(operands, launch.stream);
}

}  // namespace moiety::ops
