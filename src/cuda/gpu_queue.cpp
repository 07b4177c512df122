#include "src/cuda/gpu_queue.h"

#include <algorithm>

namespace moiety::cuda {
namespace {

struct TuningDriver {
  static constexpr const char* kRemedy = Driver::kRemedy;

  void* library;
  MOIETY_IMPORT(cuMemsetD8Async);
  MOIETY_IMPORT(cuMemcpyDtoDAsync);
  MOIETY_IMPORT(cuStreamCreate);
  MOIETY_IMPORT(cuStreamDestroy);
  MOIETY_IMPORT(cuEventCreate);
  MOIETY_IMPORT(cuEventDestroy);
  MOIETY_IMPORT(cuEventRecord);
  // Later headers rename it to a version that drivers before CUDA 12.8 lack. Both have the same signature.
  decltype(::cuEventElapsedTime)* elapsed_time =
      find_function<decltype(::cuEventElapsedTime)>(library, "cuEventElapsedTime", kRemedy);
};

const TuningDriver& more() {
  static const TuningDriver table{driver().library};
  return table;
}

CUdeviceptr address(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

CUevent new_event() {
  CUevent event = nullptr;
  check(more().cuEventCreate(&event, CU_EVENT_DEFAULT), "create an event");
  return event;
}

}  // namespace

void GpuMemory::Free::operator()(std::byte* data) const { driver().cuMemFree(address(data)); }

void GpuMemory::reserve(size_t bytes) {
  if (bytes <= bytes_) return;
  data_ = nullptr;  // first, since there may not be room for both
  bytes_ = 0;
  CUdeviceptr allocated = 0;
  check(driver().cuMemAlloc(&allocated, bytes), concat("allocate ", bytes, " bytes to measure with").c_str());
  data_.reset(reinterpret_cast<std::byte*>(allocated));
  bytes_ = bytes;
}

void GpuQueue::Destroy::operator()(CUstream stream) const { more().cuStreamDestroy(stream); }
void GpuQueue::Destroy::operator()(CUevent event) const { more().cuEventDestroy(event); }

GpuQueue::GpuQueue() : start_(new_event()), stop_(new_event()) {
  CUstream stream = nullptr;
  check(more().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  stream_.reset(stream);
}

void GpuQueue::set(std::byte* to, size_t bytes, u8 value) const {
  check(more().cuMemsetD8Async(address(to), value, bytes, stream_.get()), "set the GPU's memory");
}

void GpuQueue::fill(std::byte* to, size_t bytes, std::span<const std::byte> pattern) const {
  check(driver().cuMemcpyHtoDAsync(address(to), pattern.data(), pattern.size(), stream_.get()),
        "write to the GPU");
  for (size_t done = pattern.size(); done < bytes; done *= 2) {
    check(more().cuMemcpyDtoDAsync(address(to + done), address(to), std::min(done, bytes - done),
                                   stream_.get()),
          "copy on the GPU");
  }
  wait();
}

void GpuQueue::read(std::span<std::byte> to, const std::byte* from) const {
  check(driver().cuMemcpyDtoHAsync(to.data(), address(from), to.size(), stream_.get()), "read from the GPU");
  wait();
}

void GpuQueue::start_timing() const {
  check(more().cuEventRecord(start_.get(), stream_.get()), "record an event");
}

double GpuQueue::stop_timing() const {
  check(more().cuEventRecord(stop_.get(), stream_.get()), "record an event");
  wait();
  float milliseconds = 0;
  check(more().elapsed_time(&milliseconds, start_.get(), stop_.get()), "read an event's time");
  return 1e-3 * milliseconds;
}

void GpuQueue::wait() const { check(driver().cuStreamSynchronize(stream_.get()), "wait for the stream"); }

}  // namespace moiety::cuda
