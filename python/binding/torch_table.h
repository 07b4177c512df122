// The short way to torch's tensors, streams and allocator, through its DLPack exchange table. It only ever
// declines: the general way, in Python, then does the work or explains what is wrong.
#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "python/binding/dlpack_tensor.h"
#include "python/binding/errors.h"

namespace moiety::python {

class TorchTable {
 public:
  struct Release {
    void operator()(void* address) const;

    PyObject* raw_delete;
  };
  using Memory = std::unique_ptr<void, Release>;

  explicit TorchTable(const nb::module_& torch);

  // Whether autograd would record a call with these arguments, which may hold lists and tuples of tensors.
  bool records_grad(const nb::tuple& arguments) const;
  // Whether torch.jit.trace, autocast, a dispatch mode or forward-mode autograd is active.
  bool is_intercepted() const;
  // It changes when one of these tensors gets other memory, or another dtype, shape or strides.
  uint64_t fingerprint(const nb::tuple& tensors) const;

  // The description is valid while `array` lives.
  bool describe(nb::handle array, moiety_tensor& tensor) const;
  // A result shaped like `array`, whose description is `like`, by the quickest of torch's ways. Null unless
  // that way gives a plain, dense tensor that fits `output`. It is described in `result`.
  nb::object empty_like(nb::handle array, const moiety_tensor& like, const moiety_output& output,
                        moiety_tensor& result) const;
  void* current_stream(moiety_device device) const;
  // A bare block of the current GPU's caching allocator, which spares making a tensor. It may be released as
  // soon as the work on `stream` is queued. Null for any other device.
  Memory allocate(moiety_device device, void* stream, size_t bytes) const;

 private:
  bool read(nb::handle array, moiety_tensor& tensor) const;
  bool is_tensor(nb::handle value) const;
  bool holds_its_values(nb::handle array) const;

  // Looked up once: by name, each use would cost more than the call that it leads to.
  nb::object tensor_type_, empty_like_, is_neg_, is_zero_, plain_dispatch_, is_grad_enabled_, forward_ad_;
  std::array<nb::object, 3> interceptors_;           // None if this torch lacks them
  nb::object current_gpu_, raw_alloc_, raw_delete_;  // likewise
  nb::object requires_grad_name_ = interned("requires_grad"), dispatch_name_ = interned("__torch_dispatch__");
  const DLPackExchangeAPI* table_ = nullptr;  // null if this torch has none that we can read
};

}  // namespace moiety::python
