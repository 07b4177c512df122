// One chunk of a batch, as every pipeline takes it: its two GEMMs, and its workspace.
#pragma once

#include "src/ops/core/workspace.h"
#include "src/ops/moe/problem.h"
#include "src/ops/moe/sort_scratch.h"

namespace moiety::ops {

// It is the same on every back end, and for every pipeline.
struct ChunkScratch {
  ChunkScratch(const MoeProblem& problem, i32 chunk_tokens);

  i32 tokens;
  i64 hidden_stride, y_stride;
  size_t table_bytes = 0;
  size_t bytes = 0;
  Part<std::byte> tables, x, hidden, recoded_hidden, y;
  SortScratch sort;
};

struct ChunkGemms {
  // `x_storage` is that of the rows that the up GEMM will read.
  ChunkGemms(const MoeProblem& problem, const MoeOptions& options, i32 tokens, Storage x_storage);

  GemmProblem up, down;
};

// The pipeline adds what it alone knows, such as the groups and the down GEMM's output.
struct Chunk {
  Chunk(const MoeProblem& problem, const MoeOperands& operands, const ChunkScratch& scratch,
        std::byte* workspace);

  Slots slots;
  GemmParams up, down;
  Matrix out, addend;
};

}  // namespace moiety::ops
