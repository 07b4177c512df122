// One of a checkpoint's tensors, on the host.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "kernels/common/numbers/narrow.h"

namespace moiety::formats {

// [experts, rows, columns]. An axis that the tensor lacks has a stride of 0.
struct Stack {
  const char* data;
  DType type;
  std::array<i32, 3> shape;
  std::array<i64, 3> strides;

  const void* at(i64 expert, i64 row, i64 column) const {
    return data + (expert * strides[0] + row * strides[1] + column * strides[2]) * bytes_of(type);
  }
  template <class T>
  T read(i64 expert, i64 row, i64 column) const {
    return *static_cast<const T*>(at(expert, row, column));
  }
  Stack transposed() const {
    return {data, type, {shape[0], shape[2], shape[1]}, {strides[0], strides[2], strides[1]}};
  }
};

// Either every tensor of a checkpoint starts with an axis of experts, or there is one expert and none does.
struct Source {
  const char* name = nullptr;
  const char* data = nullptr;
  DType type = DType::none;  // `none` if absent
  std::vector<i32> shape;
  std::vector<i64> strides;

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

}  // namespace moiety::formats
