// Programmatic dependent launch. From SM90 on, every kernel is launched so that it may start before its
// predecessor on the stream has ended. On older cards both calls are empty and the stream does the ordering.
#pragma once

#include "kernels/common/base.h"

namespace moiety::ptx {

// For the launch bounds of a kernel that leaves half of an SM's registers to the next.
#if __CUDA_ARCH__ >= 900
constexpr int kOverlappingKernels = 2;
#else
constexpr int kOverlappingKernels = 1;
#endif

// Returns when the preceding kernel has ended and its writes are visible. Some thread of every block must
// call it, or this kernel could end first and release its own successor too early.
MOIETY_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or exited.
MOIETY_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// In this order, so that the next kernel can count on everything before this one being complete.
MOIETY_DEVICE void wait_and_allow_next_kernel() {
  wait_for_previous_kernel();
  allow_next_kernel();
}

// threadIdx.x, for code that runs between main loops. What is derived from it is then worked out each time,
// and not held through those loops in registers that they need.
MOIETY_DEVICE int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

}  // namespace moiety::ptx
