// An array of any library as a moiety_tensor, together with whatever keeps its memory alive.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "python/binding/errors.h"

namespace moiety::python {

class View {
 public:
  // From the result of __dlpack__. The capsule stays unconsumed, so its own destructor releases the array.
  View(const std::string& label, nb::object capsule);
  // From the attributes of a NumPy-like array; `device` is a DLPack type and index.
  View(const std::string& label, nb::object owner, uintptr_t address, std::pair<int32_t, int32_t> device,
       const std::string& dtype, std::vector<int64_t> shape, std::vector<int64_t> byte_strides,
       bool writable);

  View(const View&) = delete;
  View& operator=(const View&) = delete;

  const moiety_tensor& tensor() const { return tensor_; }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(tensor_.data) + tensor_.byte_offset; }
  bool writable() const { return writable_; }

 private:
  nb::object owner_;
  std::vector<int64_t> shape_, strides_;
  moiety_tensor tensor_{};
  bool writable_ = true;
};

}  // namespace moiety::python
