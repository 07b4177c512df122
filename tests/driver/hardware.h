// What the mock driver may hand its work to, once it has checked a call. An exception fails that call.
#pragma once

#include <cuda.h>

#include <span>
#include <string>

namespace moiety::mock {

struct TensorLayout {
  void* base;
  unsigned element_bytes;
  std::span<const cuuint64_t> extents, strides;  // the first dimension has no stride
  std::span<const cuuint32_t> box;
  CUtensorMapSwizzle swizzle;
  bool spreads_fp4;  // its elements are 4-bit codes, which count as bytes in shared memory
};

class Hardware {
 public:
  virtual ~Hardware() = default;

  virtual void* allocate(size_t bytes) = 0;
  virtual void free(void* address) noexcept = 0;
  // Before the host reads or writes these bytes.
  virtual void prepare(CUdeviceptr address, size_t bytes) = 0;
  virtual void encode(CUtensorMap& map, const TensorLayout& layout) = 0;
  // `image` is never moved or changed.
  virtual void launch(const std::string& image, const std::string& entry, const CUlaunchConfig& config,
                      void** arguments) = 0;
  virtual void synchronize() = 0;
  // Of the default stream.
  virtual bool is_capturing() = 0;
};

// For every GPU, from before the first call to the end of the process.
void attach(Hardware& hardware);

}  // namespace moiety::mock
