// Recoding x and sorting the slots do not depend on each other, and with few tokens each is all latency. So
// they share a launch: the first blocks sort, and recoding is dealt from the last block down.
#include "kernels/moe/sort.cuh"
#include "kernels/quant/recode.cuh"

namespace moiety {

extern "C" __global__ void __launch_bounds__(kSortMaxThreads)
    moiety_recode_and_sort(const __grid_constant__ SortArguments args) {
  if (blockIdx.x < args.blocks) {
    sort(args);
  } else {
    ptx::allow_next_kernel();
    ptx::wait_for_previous_kernel();
  }
  if (args.pass != SortPass::place) recode::take_tasks(args.params.recoding, gridDim.x - 1 - blockIdx.x);
}

}  // namespace moiety
