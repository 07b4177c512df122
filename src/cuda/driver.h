// The CUDA driver, loaded on first use.
#pragma once

#include <cuda.h>

#include "src/cuda/shared_library.h"

namespace moiety::cuda {

struct Driver {
  static constexpr const char* kRemedy =
      "Install an NVIDIA driver for CUDA 12.0 or later (version 525 or later).";

  void* library;
  MOIETY_IMPORT(cuInit);
  MOIETY_IMPORT(cuDriverGetVersion);
  MOIETY_IMPORT(cuGetErrorString);
  MOIETY_IMPORT(cuDeviceGetCount);
  MOIETY_IMPORT(cuDeviceGet);
  MOIETY_IMPORT(cuDeviceGetName);
  MOIETY_IMPORT(cuDeviceGetAttribute);
  MOIETY_IMPORT(cuDevicePrimaryCtxRetain);
  MOIETY_IMPORT(cuCtxGetDevice);
  MOIETY_IMPORT(cuCtxPushCurrent);
  MOIETY_IMPORT(cuCtxPopCurrent);
  MOIETY_IMPORT(cuThreadExchangeStreamCaptureMode);
  MOIETY_IMPORT(cuLibraryLoadData);
  MOIETY_IMPORT(cuLibraryGetKernel);
  MOIETY_IMPORT(cuKernelGetFunction);
  MOIETY_IMPORT(cuKernelSetAttribute);
  MOIETY_IMPORT(cuOccupancyMaxPotentialClusterSize);
  MOIETY_IMPORT(cuLaunchKernelEx);
  MOIETY_IMPORT(cuTensorMapEncodeTiled);
  MOIETY_IMPORT(cuMemAlloc);
  MOIETY_IMPORT(cuMemFree);
  MOIETY_IMPORT(cuMemcpyHtoDAsync);
  MOIETY_IMPORT(cuMemcpyDtoHAsync);
  MOIETY_IMPORT(cuStreamGetCtx);
  MOIETY_IMPORT(cuStreamIsCapturing);
  MOIETY_IMPORT(cuStreamSynchronize);
};

// Loaded and initialised. MOIETY_UNAVAILABLE says what to install.
const Driver& driver();

[[noreturn]] void fail_with(CUresult result, const char* action);

// `action` completes "could not ...".
inline void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS) fail_with(result, action);
}

// While any stream is being captured, the driver refuses calls that might synchronise unless the thread says
// that it knows. Use it only around calls that touch no stream of the caller's.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange_(&mode_); }
  ~RelaxedCapture() { exchange_(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  decltype(Driver::cuThreadExchangeStreamCaptureMode) exchange_ = driver().cuThreadExchangeStreamCaptureMode;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace moiety::cuda
