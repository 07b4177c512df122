// Separate expert weights: checked once, when they are bound, so that a call's checks do not grow with them.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "src/api/tensor.h"
#include "src/ops/core/host_block.h"

namespace moiety::api {

class SeparateExperts {
 public:
  static SeparateExperts from_pointers(const moiety_tensor* like, void* const* pointers, i32 count);
  static SeparateExperts from_tensors(const moiety_tensor* tensors, i32 count);

  // As if stacked: the shape [E,N,K], dtype and device, with no memory.
  const Tensor& stack() const { return stack_; }
  Storage storage() const { return storage_; }
  ops::Weights weights() const;
  bool overlaps(const Tensor& other) const;
  // Whether any two elements have the same address. Interleaved matrices are compared in pairs, so only the
  // first call works it out.
  bool overlaps_itself() const;

 private:
  SeparateExperts(const Tensor& like, std::vector<Tensor> matrices);

  struct Verdict {
    std::once_flag reached;
    bool overlaps = false;
  };

  bool any_pair_overlaps() const;

  Tensor stack_;
  Storage storage_;
  Matrix first_;
  std::vector<Matrix> table_;
  std::vector<Tensor> by_address_;
  i64 longest_span_ = 0;
  std::shared_ptr<Verdict> verdict_ = std::make_shared<Verdict>();
};

}  // namespace moiety::api

struct moiety_experts : moiety::api::SeparateExperts {};
