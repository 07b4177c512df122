// A layer from its ids, or from its logits, on. It takes the batch in chunks of tokens, and each chunk
// through one pipeline. A call that saves for the backward pass is sorted, and in one chunk.
#pragma once

#include <optional>

#include "src/ops/inputs/aligned_input.h"
#include "src/ops/moe/fp8_experts.h"
#include "src/ops/moe/small_batch.h"
#include "src/ops/moe/sorted.h"

namespace moiety::ops {

class FusedMoe final : public Plan {
 public:
  static constexpr const char* kName = "fused_moe";
  using Problem = MoeProblem;
  using Options = MoeOptions;
  using Operands = MoeOperands;

  FusedMoe(const Backend& backend, const Problem& given, const Options& options);

  const Problem& problem() const { return given_; }
  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  void run_chunks(const Operands& operands, std::byte* workspace, Stream stream) const;
  void run_chunk(const Operands& operands, std::byte* workspace, Stream stream) const;
  void stage_and_run(Operands operands, std::byte* workspace, Stream stream) const;

  Problem given_;
  Fp8Experts fp8_;          // whose room is the start of the workspace
  const Problem& problem_;  // as it is computed
  i32 chunk_tokens_;
  ChunkScratch scratch_;
  AlignedInput x_;
  const Step<UploadParams>* upload_ = nullptr;
  // Exactly one of these.
  std::optional<SmallBatchPipeline> small_batch_;
  std::optional<SortedPipeline> sorted_;
};

}  // namespace moiety::ops
