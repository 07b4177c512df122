// The pipeline for a few tokens: one launch for each GEMM, which also route, and take a shared expert.
// There is no sort and no combine. Adapters take one more launch.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/moe/chunk.h"

namespace moiety::ops {

class SmallBatchPipeline {
 public:
  // Whether the options name it, or else whether it can run and is the faster. It takes both GEMMs or
  // neither.
  static bool is_chosen(const Backend& backend, const MoeProblem& problem, const MoeOptions& options,
                        const ChunkGemms& gemms, const ChunkScratch& scratch, i32 tokens);

  SmallBatchPipeline(Steps& steps, const MoeProblem& problem, const ChunkGemms& gemms, i32 tokens);

  void run(const MoeProblem& problem, Chunk& chunk, const ChunkScratch& scratch, std::byte* workspace,
           Stream stream) const;

 private:
  UpAndDown<const Step<SmallBatchParams>*> steps_{};
  const Step<SlotLoraParams>* lora_ = nullptr;
};

}  // namespace moiety::ops
