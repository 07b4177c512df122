// The pipeline for any batch: sort the slots, the up GEMM with its gather and activation, the down GEMM, and
// combine. The sort also routes, and works out a shared expert's gate. Quantized weights may add a pass
// before either GEMM; see RecodedInput and OrderedInput. So does an adapter, whose product that GEMM then
// finishes.
//
// A shared expert joins the routed experts' launches if one kernel can multiply both. Otherwise it has two
// GEMMs of its own. Either way the combine adds its outputs, weighted by the gate.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/moe/chunk.h"

namespace moiety::ops {

class SortedPipeline {
 public:
  SortedPipeline(const Backend& backend, const MoeProblem& problem, const MoeOptions& options,
                 const ChunkGemms& gemms);

  // Of the ChunkScratch for all of a problem's tokens at once.
  static size_t bytes_at_once(const Backend& backend, const MoeProblem& problem, const MoeOptions& options);

  // For ChunkScratch, which must be settled before the steps are added.
  bool requantizes() const { return routed_.up.spec.requantizes; }
  void add_steps(Steps& steps, const MoeProblem& problem, const MoeOptions& options,
                 const ChunkScratch& scratch, i32 tokens);

  void run(const MoeProblem& problem, Chunk& chunk, const ChunkScratch& scratch, std::byte* workspace,
           Stream stream) const;

 private:
  void join_shared(const Backend& backend, const MoeProblem& problem, const ExpertGemms& shared);
  bool joins_shared() const { return routed_.up.spec.joins_shared; }
  // A static scale may give the shared expert alone a pass between the GEMMs.
  bool overlaps_gemms() const {
    return routed_.overlap() && (!shared_ || !joins_shared() || shared_->overlap());
  }

  void run_shared_apart(const ExpertGemms& shared, Chunk& chunk, const ExpertScratch& scratch,
                        std::byte* workspace, u32* counters, Stream stream) const;
  void finish(const MoeProblem& problem, Chunk& chunk, const SortParams& sort, const LoraParams& lora,
              i32 slab_columns, Stream stream) const;

  ExpertGemms routed_;
  Storage x_storage_;  // before any recoding
  UpAndDown<const LoraStep*> shrinks_{};
  std::optional<ExpertGemms> shared_;
  const Step<RouteParams>* route_ = nullptr;  // only if the sort cannot
  const Step<SortParams>* sort_ = nullptr;
  UpAndDown<const GemmStep*> gemms_{}, shared_gemms_{};
  const Step<CombineParams>* combine_ = nullptr;
};

}  // namespace moiety::ops
