// A call's arguments, by name. They come as one tuple, and their names are those of the public function's
// parameters, so Python's signature is the only place that lists them in order.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "python/binding/errors.h"

namespace moiety::python {

struct Name {
  const char* text;  // for messages
  PyObject* key;     // interned
};

template <size_t kLength>
struct Text {
  constexpr Text(const char (&text)[kLength]) {  // NOLINT(google-explicit-constructor)
    std::ranges::copy(text, shown.begin());
    std::ranges::replace_copy(text, identifier.begin(), '.', '_');
  }

  std::array<char, kLength> shown{}, identifier{};
};

// "bias1"_arg names the parameter bias1, and "shared.w1"_arg the parameter shared_w1.
template <Text kText>
Name operator""_arg() {
  static PyObject* const key = interned(kText.identifier.data()).release().ptr();
  return {kText.shown.data(), key};
}

// The places of an operation's parameters. A call asks for some thirty, so they are hashed by address.
class Parameters {
 public:
  void append(const char* name) {
    if (size_ == kSlots / 2) raise(PyExc_ValueError, "too many parameters");
    nb::object key = interned(name);
    slots_[slot_of(key.ptr())] = {key, size_++};
  }

  size_t size() const { return size_; }
  // Past any tuple for a name that is not among them.
  size_t place_of(Name name) const { return slots_[slot_of(name.key)].place; }

 private:
  static constexpr size_t kSlots = 128;

  struct Slot {
    nb::object key;
    size_t place = kSlots;
  };

  size_t slot_of(const PyObject* key) const {
    size_t slot = reinterpret_cast<uintptr_t>(key) / alignof(std::max_align_t) % kSlots;
    while (slots_[slot].key.is_valid() && slots_[slot].key.ptr() != key) slot = (slot + 1) % kSlots;
    return slot;
  }

  std::array<Slot, kSlots> slots_;
  size_t size_ = 0;
};

class Given {
 public:
  Given() = default;
  // There may be fewer values than parameters.
  Given(const Parameters& parameters, const nb::tuple& values)
      : parameters_(&parameters), values_(values), count_(values.size()) {}

  // None for one that this function does not have.
  nb::handle operator[](Name name) const {
    const size_t place = parameters_->place_of(name);
    return place < count_ ? PyTuple_GetItem(values_.ptr(), static_cast<Py_ssize_t>(place)) : Py_None;
  }

 private:
  const Parameters* parameters_ = nullptr;
  nb::handle values_;
  size_t count_ = 0;
};

}  // namespace moiety::python
