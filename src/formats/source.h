// One of a checkpoint's tensors, on the device of its weights.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "kernels/common/formats/stored_array.h"

namespace moiety::formats {

// Where each expert of a list starts. Empty for a stacked tensor.
struct Listed {
  std::span<char* const> on_host;
  char* const* on_device = nullptr;  // a copy, in the memory of the device that has the tensors
};

// [experts, rows, columns]. An axis that the tensor lacks has a stride of 0.
struct Stack {
  char* data;
  Listed listed;
  DType type;
  std::array<i32, 3> shape;
  std::array<i64, 3> strides;

  const char* at(i32 expert, i64 row, i64 column) const {
    const char* const first =
        listed.on_host.empty() ? data + expert * strides[0] * moiety::bytes_of(type) : listed.on_host[expert];
    return first + (row * strides[1] + column * strides[2]) * moiety::bytes_of(type);
  }
  bool is_dense() const;
  // With one element for each block of `k` columns of weights.
  StoredArray stored(i32 k, i32 block_rows = 1, i32 block_columns = 1) const;
  Stack transposed() const {
    return {data, listed, type, {shape[0], shape[2], shape[1]}, {strides[0], strides[2], strides[1]}};
  }
};

// Either every tensor of a checkpoint starts with an axis of experts, or there is one expert and none does.
struct Source {
  const char* name = nullptr;
  char* data = nullptr;      // of a list, its first expert's
  DType type = DType::none;  // `none` if absent
  std::vector<i32> shape;
  std::vector<i64> strides;
  Listed listed;

  bool present() const { return type != DType::none; }
  // Such as "qzeros has shape [4, 16]".
  std::string has_shape() const;
  void require_type(std::initializer_list<DType> types) const;
};

// Reads the tensors that go with the weights.
class Companions {
 public:
  // `form` is the weights' usual shape without the experts, such as "N, K/8".
  Companions(const Source& weights, const char* form);

  const Stack& weights() const { return stack_; }
  i32 experts() const { return stack_.shape[0]; }

  // -1 stands for any extent.
  Stack matrices(const Source& source, i32 rows, i32 columns) const;
  // As [experts, 1, length].
  Stack vectors(const Source& source, i32 length) const;
  // One value for all; or for each expert one, one for each of its `rows`, or with `halves` also two. As
  // [experts, length, 1].
  Stack row_values(const Source& source, i32 rows, bool halves) const;
  bool has_matrices(const Source& source) const { return source.shape.size() == source_.shape.size(); }

  [[noreturn]] void refuse(const Source& source, const std::string& expected) const;
  // Such as "[8, 4, any]".
  std::string shape_text(std::initializer_list<i32> extents) const;

 private:
  bool stacked() const { return source_.shape.size() == 3; }
  Stack view(const Source& source, std::initializer_list<i32> extents) const;

  const Source& source_;
  Stack stack_{};
};

// The values along an axis that holds `packed` elements of `per_element` each.
i32 unpacked_extent(const Source& source, i32 packed, i32 per_element);

}  // namespace moiety::formats
