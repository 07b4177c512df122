#include "kernels/common/steps/moe_launch.h"
#include "kernels/ptx/grid.cuh"
#include "kernels/quant/recode.cuh"

namespace moiety::recode {

extern "C" __global__ void __launch_bounds__(kCappedRowKernelThreads, 1)
    moiety_recode(const __grid_constant__ Params p) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  take_tasks(p, blockIdx.x);
}

}  // namespace moiety::recode
