// Python exceptions, from the C ABI's statuses and from the binding's own checks.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>
#include <string_view>

#include "moiety/moiety.h"

namespace moiety::python {

namespace nb = nanobind;

// A name that Python finds in a dictionary without hashing or comparing its text.
inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// An argument as messages name it: "fused_moe: w1[3]".
struct Label {
  const char* operation;
  const char* argument;
  Py_ssize_t element = -1;

  std::string text() const {
    const std::string name = std::string(operation) + ": " + argument;
    return element < 0 ? name : name + "[" + std::to_string(element) + "]";
  }
};

// The library's text may quote paths, which need not be UTF-8.
inline nb::object decoded(std::string_view text) {
  nb::object string =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
  if (!string.is_valid()) throw nb::python_error();
  return string;
}

[[noreturn]] inline void raise(PyObject* type, const std::string& message) {
  PyErr_SetObject(type, decoded(message).ptr());
  throw nb::python_error();
}

[[noreturn]] inline void refuse(PyObject* type, Label label, const std::string& expected,
                                const std::string& given) {
  raise(type, label.text() + " must be " + expected + ", got " + given);
}

[[noreturn]] inline void refuse_type(Label label, const std::string& expected, nb::handle given) {
  refuse(PyExc_TypeError, label, expected, nb::inst_name(given).c_str());
}

inline PyObject* exception_of(moiety_status status) {
  switch (status) {
    case MOIETY_BAD_VALUE: return PyExc_ValueError;
    case MOIETY_BAD_TYPE: return PyExc_TypeError;
    case MOIETY_OUT_OF_MEMORY: return PyExc_MemoryError;
    default: return PyExc_RuntimeError;
  }
}

inline void check(moiety_status status) {
  if (status == MOIETY_INTERRUPTED && PyErr_Occurred() != nullptr) throw nb::python_error();  // see signals.h
  if (status != MOIETY_OK) raise(exception_of(status), moiety_last_error());
}

template <class Function, class... Arguments>
moiety_status without_gil(Function function, Arguments... arguments) {
  const nb::gil_scoped_release unlocked;
  return function(arguments...);
}

using Plan = std::unique_ptr<moiety_plan, decltype(&moiety_plan_destroy)>;

// From a C function that returns NULL on failure.
inline nb::object json(const char* text) {
  if (text == nullptr) raise(PyExc_RuntimeError, moiety_last_error());
  return decoded(text);
}

// For the C functions that cannot know which call they serve.
[[noreturn]] inline void raise_status(moiety_status status, const std::string& where) {
  raise(exception_of(status), where + ": " + moiety_last_error());
}

}  // namespace moiety::python
