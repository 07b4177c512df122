#include "python/binding/view.h"

#include "python/binding/dlpack_tensor.h"
#include "python/binding/dtypes.h"

namespace moiety::python {
namespace {

template <class T>
const T* content(nb::handle capsule, const char* name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  return static_cast<const T*>(PyCapsule_GetPointer(capsule.ptr(), name));
}

}  // namespace

View::View(const std::string& label, nb::object capsule) : owner_(std::move(capsule)) {
  if (const auto* unversioned = content<DLManagedTensor>(owner_, "dltensor")) {
    tensor_ = from_dlpack(unversioned->dl_tensor);
    return;
  }
  const auto* owned = content<DLManagedTensorVersioned>(owner_, "dltensor_versioned");
  if (owned == nullptr || owned->version.major != DLPACK_MAJOR_VERSION) {
    raise(PyExc_TypeError,
          label + " must export an unused DLPack capsule of version 0 or 1, got " + nb::repr(owner_).c_str());
  }
  tensor_ = from_dlpack(owned->dl_tensor);
  writable_ = (owned->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
}

View::View(const std::string& label, nb::object owner, uintptr_t address, std::pair<int32_t, int32_t> device,
           const std::string& dtype, std::vector<int64_t> shape, std::vector<int64_t> byte_strides,
           bool writable)
    : owner_(std::move(owner)),
      shape_(std::move(shape)),
      strides_(std::move(byte_strides)),
      writable_(writable) {
  const std::optional<moiety_dtype> element = dtype_named(dtype);
  if (!element) {
    raise(PyExc_TypeError, label + " has dtype " + dtype +
                               "; expected bfloat16, float16 or float32 values, or int32 or int64 indices");
  }
  for (int64_t& stride : strides_) stride /= element->bits * element->lanes / 8;
  tensor_ = {.data = reinterpret_cast<void*>(address),
             .device = {device.first, device.second},
             .ndim = static_cast<int32_t>(shape_.size()),
             .dtype = *element,
             .shape = shape_.data(),
             .strides = strides_.data()};
}

}  // namespace moiety::python
