// Adds the partial sums of each group that was cut, in order. A thread takes one element after another.
#include "kernels/wgrad/task.cuh"

namespace moiety::wgrad {

extern "C" __global__ void __launch_bounds__(kSumThreads)
    moiety_wgrad_sum(const __grid_constant__ Arguments args) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const i64 elements = i64{args.m} * args.n;
  const i32 line = runs_along_m(kSpec) ? args.m : args.n;
  for (i32 index = 0; index < args.counts->splits; ++index) {
    const Split split = args.splits[index];
    const Matrix out = out_matrix(args, split.group);
    for (i64 element = i64{blockIdx.x} * kSumThreads + threadIdx.x; element < elements;
         element += i64{gridDim.x} * kSumThreads) {
      const float* const parts = args.partials + split.first_partial * elements + element;
      float sum = 0;
#pragma unroll 4
      for (i32 part = 0; part < split.partials; ++part) sum += parts[part * elements];
      const i64 m = runs_along_m(kSpec) ? element % line : element / line;
      const i64 n = runs_along_m(kSpec) ? element / line : element % line;
      out.store(kSpec.output, m, n, kSpec.accumulate ? out.load(kSpec.output, m, n) + sum : sum);
    }
  }
}

}  // namespace moiety::wgrad
