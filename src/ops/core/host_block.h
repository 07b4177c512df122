// Operands that start on the host travel to the workspace together, in one launch.
#pragma once

#include <array>
#include <cstring>
#include <span>

#include "src/backend/backend.h"

namespace moiety::ops {

// Expert weights as a call brings them: `experts.table` is still null.
struct Weights {
  Experts experts;
  std::span<const Matrix> table;  // on the host; empty for stacked weights
  WeightScales scales;
};

// Large, and meant for the stack, so that a run does not allocate. Append the most aligned types first.
class HostBlock {
 public:
  explicit HostBlock(std::byte* destination) : destination_(destination) {}

  // Where the next value will be on the device.
  std::byte* end() const { return destination_ + size_; }

  // Returns where the values will be on the device, or null if there are none.
  template <class T>
  T* append(std::span<const T> values) {
    if (values.empty()) return nullptr;
    T* const on_device = reinterpret_cast<T*>(end());
    std::memcpy(bytes_.data() + size_, values.data(), values.size_bytes());
    size_ += values.size_bytes();
    return on_device;
  }

  template <class T>
  T* append_one(T value) {
    return append(std::span<const T>(&value, 1));
  }

  void send(const Step<UploadParams>& upload, Stream stream) const {
    upload.run({destination_, bytes_.data(), size_}, stream);
  }

 private:
  // A layer's two tables, and as many tile counters.
  static constexpr size_t kCapacity = (sizeof(Matrix) + sizeof(u32)) * kMaxExperts * 2;

  std::byte* destination_;
  size_t size_ = 0;
  std::array<std::byte, kCapacity> bytes_;
};

}  // namespace moiety::ops
