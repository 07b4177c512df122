// The C ABI's handle of quantized weights, and what the functions that make one share.
#pragma once

#include "src/api/devices.h"
#include "src/api/guard.h"
#include "src/api/tensor.h"
#include "src/formats/quantized.h"

struct moiety_quantized : moiety::formats::Quantized {};

namespace moiety::api {

constexpr const char* kQuantizedName = "QuantizedWeights";

// Whether `tensor` shares memory with any of their arrays.
bool overlap(const formats::Quantized& weights, const Tensor& tensor);

inline formats::Place place_of(Device device) {
  const FormatBackend& backend = backend_of(device).formats();
  return {device, &backend, backend.tensor_cores()};
}

template <class Make>
moiety_status create(const char* operation, moiety_quantized** quantized, const Make& make) {
  return guard(operation, [&] {
    moiety_quantized*& handle = cleared("quantized", quantized);
    handle = new moiety_quantized{make()};
  });
}

// New weights are ready on every stream. The first wait refuses a capture before anything is launched.
template <class Make>
formats::Quantized finished(const formats::Place& place, Stream stream, const Make& make) {
  place.backend->wait(stream);
  formats::Quantized made = make();
  place.backend->wait(stream);
  return made;
}

}  // namespace moiety::api
