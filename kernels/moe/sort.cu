#include "kernels/moe/sort.cuh"

namespace moiety {

extern "C" __global__ void __launch_bounds__(kSortMaxThreads)
    moiety_sort(const __grid_constant__ SortArguments args) {
  sort(args);
}

}  // namespace moiety
