// The same weights in another place, another form, or other weights' memory. No value changes.
#pragma once

#include "src/formats/quantized.h"

namespace moiety::formats {

// In the form that `place` keeps. They share the memory of `weights` if those are already so.
Quantized moved(const Quantized& weights, Place place, const Context& context = {});

// `to` must be able to hold every value of `from`: their layouts may differ only in that its blocks are
// smaller, or in arrays that `from` does without. On one device it only queues the work.
void copy(const Quantized& to, const Quantized& from, const Context& context = {});

}  // namespace moiety::formats
