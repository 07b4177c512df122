// A call's arguments, by name. They come as one tuple, and their names are those of the public function's
// parameters, so Python's signature is the only place that lists them in order.
#pragma once

#include <algorithm>
#include <array>
#include <span>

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

class Given {
 public:
  Given() = default;
  // The names are interned. There may be fewer values than names.
  Given(std::span<const nb::object> names, const nb::tuple& values)
      : names_(names.first(std::min(names.size(), values.size()))), values_(values) {}

  // None for one that this function does not have.
  nb::handle operator[](Name name) const {
    const auto found = std::ranges::find(names_, name.key, &nb::object::ptr);
    return found == names_.end() ? Py_None : PyTuple_GetItem(values_.ptr(), found - names_.begin());
  }

 private:
  std::span<const nb::object> names_;
  nb::handle values_;
};

}  // namespace moiety::python
