// One chunk of a batch, as every pipeline takes it: its GEMMs, and its workspace.
#pragma once

#include <optional>

#include "src/ops/core/workspace.h"
#include "src/ops/moe/expert_gemms.h"
#include "src/ops/moe/problem.h"
#include "src/ops/moe/sort_scratch.h"

namespace moiety::ops {

// The rows that the routed experts, or the shared one, read and write. For sorted weights, x in their order
// borrows y, and the activations are put in order where they lie.
struct ExpertScratch {
  Part<std::byte> x, recoded_x, hidden, recoded_hidden, y;
  UpAndDown<Part<std::byte>> shrunk;  // by the adapters
  i64 hidden_stride = 0, y_stride = 0;
};

// It grows with the tokens, and is the same on every back end but for `requantizes`, which makes it smaller.
struct ChunkScratch {
  ChunkScratch() = default;
  // With `requantizes`, the routed experts' up GEMM writes only FP8.
  ChunkScratch(const MoeProblem& problem, i32 chunk_tokens, bool requantizes);

  size_t table_bytes = 0;
  size_t bytes = 0;
  Part<std::byte> tables;
  SortScratch sort;
  ExpertScratch routed, shared;
  Part<i32> ids;
  Part<float> weights, gates;
  // For a small batch's adapters, in the room of the routed experts' outputs; see SlotLoraParams.
  Part<float> preactivation, lora_products;
  // The routed experts' outputs are by far the largest part. So with many slots, the down GEMM and the
  // combine take this many columns at a time. That reads no weight twice, and changes no bit.
  i32 slab_columns = 0;
};

struct ChunkGemms {
  // `x_storage` is that of the rows that the up GEMMs will read.
  ChunkGemms(const MoeProblem& problem, const MoeOptions& options, i32 chunk_tokens, Storage x_storage);

  i32 tokens;
  UpAndDown<GemmProblem> routed;
  std::optional<UpAndDown<GemmProblem>> shared;
};

// The pipeline adds what it alone knows, such as the groups.
struct Chunk {
  Chunk(const MoeProblem& problem, const MoeOperands& operands, const ChunkScratch& scratch,
        std::byte* workspace);

  Slots slots;
  RouteParams route;
  GateParams gate{};
  UpAndDown<GemmParams> routed, shared{};
  Matrix out;
  u32* tickets;
  const FeedForward::Operands& experts;
  IndexVector adapters;
};

}  // namespace moiety::ops
