// A stream of the tuner's own, and memory for it to work on. The device must be current for every call.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "src/backend/backend.h"
#include "src/cuda/driver.h"

namespace moiety::cuda {

class GpuMemory {
 public:
  // At least `bytes`, on a 256-byte boundary. Growing loses the contents.
  void reserve(size_t bytes);
  std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Free> data_;
  size_t bytes_ = 0;
};

// It neither waits for any other stream nor holds one up, so a capture elsewhere goes on undisturbed.
class GpuQueue {
 public:
  GpuQueue();

  Stream stream() const { return stream_.get(); }

  void set(std::byte* to, size_t bytes, u8 value) const;
  // Repeats a pattern from the host, of at most `bytes`.
  void fill(std::byte* to, size_t bytes, std::span<const std::byte> pattern) const;
  // Waits for the data.
  void read(std::span<std::byte> to, const std::byte* from) const;

  void start_timing() const;
  // Waits for the work since the start, and returns its seconds.
  double stop_timing() const;

 private:
  struct Destroy {
    void operator()(CUstream stream) const;
    void operator()(CUevent event) const;
  };

  void wait() const;

  std::unique_ptr<CUstream_st, Destroy> stream_;
  std::unique_ptr<CUevent_st, Destroy> start_, stop_;
};

}  // namespace moiety::cuda
