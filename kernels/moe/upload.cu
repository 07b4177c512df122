// Copies its own argument to device memory. One block.
#include "configuration.h"  // generated: kWords
#include "kernels/common/steps/moe_launch.h"
#include "kernels/ptx/grid.cuh"

namespace moiety {

extern "C" __global__ void __launch_bounds__(kUploadThreads)
    moiety_upload(const __grid_constant__ UploadArguments<kWords> args) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (u32 i = threadIdx.x; i < args.count; i += kUploadThreads) args.to[i] = args.words[i];
}

}  // namespace moiety
