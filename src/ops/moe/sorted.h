// The pipeline for any batch: sort the slots, the up GEMM with its gather and activation, the down GEMM, and
// combine. Quantized weights may add a pass before either GEMM; see RecodedInput.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/inputs/recoded_input.h"
#include "src/ops/moe/chunk.h"

namespace moiety::ops {

class SortedPipeline {
 public:
  SortedPipeline(Steps& steps, const MoeProblem& problem, const MoeOptions& options, ChunkGemms gemms,
                 i32 tokens);

  void run(const MoeProblem& problem, Chunk& chunk, const ChunkScratch& scratch, std::byte* workspace,
           Stream stream) const;

 private:
  RecodedInput x_, hidden_;
  bool up_requantizes_;  // its epilogue does what `hidden_` would
  bool overlaps_gemms_;
  const Step<SortParams>* sort_;
  const GemmStep *up_, *down_;
  const Step<CombineParams>* combine_;
};

}  // namespace moiety::ops
