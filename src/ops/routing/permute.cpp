#include "src/ops/routing/permute.h"

namespace moiety::ops {

Permute::Permute(const Backend& backend, const Problem& problem, Options options)
    : Plan(kName, backend), problem_(problem) {
  // Spread learns how many rows are in use from the last offset. With no experts a 0 is uploaded in its
  // place.
  WorkspaceLayout workspace;
  if (problem.experts == 0) {
    no_rows_ = workspace.reserve<i32>(1);
    upload_ = add("upload", backend.upload(sizeof(i32)));
  }
  const i32 slots = problem.tokens * problem.top_k;
  histograms_ = workspace.reserve<i32>(sort_scratch_words(slots));
  const bool vectorized = problem.x_storage == Storage::row_major &&
                          problem.out_storage == Storage::row_major &&
                          i64{problem.columns} * bytes_of(problem.type) % kVectorBytes == 0;
  sort_ = add("sort", backend.sort({slots, problem.experts, options.max_sms}));
  spread_ = add("spread", backend.spread({{problem.type, vectorized}, slots, options.max_sms}));
  load({{problem.type, {slots, problem.columns}},
        {DType::int32, {problem.experts}},
        {DType::int32, {problem.tokens, problem.top_k}}},
       workspace.bytes());
}

void Permute::run(const Operands& operands, const moiety_launch& launch) const {
  std::byte* const workspace = workspace_base(launch, workspace_bytes());
  i32* const used_rows =
      upload_ != nullptr ? no_rows_.in(workspace) : operands.offsets + (problem_.experts - 1);
  if (upload_ != nullptr) {
    constexpr i32 kNoRows = 0;
    upload_->run({used_rows, &kNoRows, sizeof kNoRows}, launch.stream);
  }
  sort_->run({.slots = {.ids = operands.ids,
                        .tokens = operands.tokens,
                        .top_k = problem_.top_k,
                        .experts = problem_.experts},
              .offsets = operands.offsets,
              .row_of_slot = operands.rows,
              .histograms = histograms_.in(workspace)},
             launch.stream);
  spread_->run({.x = operands.x,
                .out = operands.out,
                .row_of_slot = operands.rows,
                .used_rows = used_rows,
                .tokens = operands.tokens,
                .top_k = problem_.top_k,
                .columns = problem_.columns},
               launch.stream);
}

}  // namespace moiety::ops
