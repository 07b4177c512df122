// A factor such as alpha: one value, or one for each expert, on the host or on the device.
#pragma once

#include "src/ops/core/host_block.h"

namespace moiety::ops {

// How it reaches the kernel. Host values are read during the call and travel as floats.
enum class ScalarSource : u8 { none, device, host_value, host_vector };

inline std::string_view describe(ScalarSource source) {
  switch (source) {
    case ScalarSource::device: return "on the GPU";
    case ScalarSource::host_value: return "one value on the host";
    case ScalarSource::host_vector: return "a value for each expert on the host";
    default: return "absent";
  }
}

inline size_t upload_bytes(ScalarSource source, i32 experts) {
  return source == ScalarSource::host_vector ? experts * sizeof(float) : 0;
}

struct ExpertScalars {
  ScalarSource source;
  Vector values;
  DType type;

  DType kernel_type() const {
    return source == ScalarSource::none || source == ScalarSource::device ? type : DType::fp32;
  }

  // The two halves of a kernel's argument, before any upload.
  Vector on_device() const { return source == ScalarSource::device ? values : Vector{}; }
  float host_value() const { return source == ScalarSource::host_value ? values.load(type, 0) : 0; }

  // Like `on_device`, once the block has been sent.
  Vector append_to(HostBlock& block, i32 experts) const {
    if (source != ScalarSource::host_vector) return on_device();
    const Vector uploaded{block.end(), 1};
    for (i32 expert = 0; expert < experts; ++expert) block.append_one(values.load(type, expert));
    return uploaded;
  }
};

}  // namespace moiety::ops
