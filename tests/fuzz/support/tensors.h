// Tensors of drawn layouts and values, a few of them malformed. Each small one has a heap buffer of exactly
// the bytes that it spans, so that ASan sees any stray access. A large one has only an address.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "kernels/common/numbers/number.h"
#include "moiety/moiety.h"
#include "tests/fuzz/support/draw.h"

namespace moiety::fuzz {

using Sizes = std::vector<i64>;

class Tensors {
 public:
  // The value of an integer tensor at an index in row-major order.
  using Values = std::function<i64(i64)>;

  explicit Tensors(Draw& draw) : draw_(draw) {}

  // An empty `values` gives any.
  const moiety_tensor* input(DType type, const Sizes& shape, const Values& values = {});
  // Mostly row-major and dense.
  const moiety_tensor* dense_input(DType type, const Sizes& shape);
  const moiety_tensor* output(DType type, const Sizes& shape, bool dense = false);
  const moiety_tensor* also_output(const moiety_tensor* input);

  // Whether every tensor has memory on the host, and few enough elements to compute with.
  bool usable() const { return usable_; }
  void forbid_use() { usable_ = false; }
  // Of the inputs' memory.
  u64 digest() const;

 private:
  struct Held {
    Sizes shape, strides;
    std::vector<std::byte> memory;
    moiety_tensor tensor;
    bool written;
  };

  Held& make(DType type, const Sizes& shape, bool dense, const Values& values);
  void choose_strides(Held& held, bool dense);
  void give_memory(Held& held, DType type, const Values& values);
  void fill(Held& held, DType type);
  void damage(Held& held);

  Draw& draw_;
  std::deque<Held> held_;
  bool usable_ = true;
};

}  // namespace moiety::fuzz
