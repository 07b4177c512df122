// The edge of the C ABI: no exception crosses it.
#pragma once

#include <algorithm>
#include <cstring>

#include "src/support/error.h"

namespace moiety::api {

// Call it in a handler. Makes the exception in flight this thread's last error, prefixed with `operation`.
moiety_status record_exception(const char* operation) noexcept;

template <class Body>
moiety_status guard(const char* operation, Body body) noexcept {
  try {
    body();
    return MOIETY_OK;
  } catch (...) {
    return record_exception(operation);
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) fail(MOIETY_BAD_VALUE, name, " is null; expected a valid pointer");
  return *pointer;
}

// A struct that starts with its size, as this release knows it. The fields that an older caller's struct
// lacks are 0. A newer caller's may be larger, provided that it uses none of the new fields.
//
// An older struct's padding may hold anything, so a field that is appended must start where that struct
// ended: at a multiple of 8.
template <class Struct>
Struct whole(const char* name, const Struct* given) {
  // No release's struct will be larger, so such a size is garbage and the bytes behind it are not ours to
  // read.
  constexpr size_t kMaxBytes = 4096;
  const auto* const bytes = reinterpret_cast<const char*>(given);
  size_t size = 0;
  std::memcpy(&size, &required(name, bytes), sizeof size);
  if (size <= sizeof size || size > kMaxBytes || size % alignof(Struct) != 0) {
    fail(MOIETY_BAD_VALUE, name, ".size is ", size, "; expected the struct's sizeof, ", sizeof(Struct));
  }
  const size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    fail(MOIETY_BAD_VALUE, name, ".size is ", size, ", but Moiety ", moiety_version(),
         " knows only the first ", sizeof(Struct), " bytes; expected the rest to be 0");
  }
  Struct copy{};
  std::memcpy(static_cast<void*>(&copy), bytes, known);
  return copy;
}

// Where a new handle goes. It is null unless the call succeeds, so it can always be destroyed.
template <class Handle>
Handle*& cleared(const char* name, Handle** handle) {
  return required(name, handle) = nullptr;
}

}  // namespace moiety::api
