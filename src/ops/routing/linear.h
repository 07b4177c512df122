// out = x @ w.T + bias in float32, such as a router's logits: a GEMM with one group.
#pragma once

#include "src/ops/core/plan.h"
#include "src/ops/core/problem.h"
#include "src/ops/inputs/aligned_input.h"

namespace moiety::ops {

class Linear final : public Plan {
 public:
  static constexpr const char* kName = "linear";

  struct Problem {
    i32 tokens, n, k;
    DType input, bias;  // w has x's dtype
    Storage x_storage, w_storage, out_storage;
  };

  struct Options {
    int max_sms = 0;
    bool batch_invariant = false;
  };

  struct Operands {
    i32 tokens;  // at most the planned number
    Matrix x, w, out;
    Vector bias;
  };

  Linear(const Backend& backend, const Problem& problem, const Options& options);

  void run(const Operands& operands, const moiety_launch& launch) const;

 private:
  // What the GEMM step reads from the workspace.
  struct Uploaded {
    i32 offset;
    u32 tile_counter;
  };

  Problem problem_;
  AlignedInput x_;
  Part<std::byte> x_copy_;
  Part<Uploaded> uploaded_;
  // Either the first, or the other two.
  const Step<SmallBatchParams>* small_batch_ = nullptr;
  const Step<UploadParams>* upload_ = nullptr;
  const GemmStep* gemm_ = nullptr;
};

}  // namespace moiety::ops
