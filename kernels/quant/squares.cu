// 16-bit weights or grouped rows to FP8, straight and turned; see common/formats/squares.h.
#include "kernels/device/groups.cuh"
#include "kernels/quant/squares.cuh"

namespace moiety::squares {

// The pass is bound by latency. On SM90, one image of grouped rows leaves the registers for a third block.
constexpr int kBlocksPerSm =
    __CUDA_ARCH__ == 900 && kSpec.grouped && kSpec.straight == Scaling::absent ? 3 : 2;

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    moiety_squares(const __grid_constant__ Params p) {
  const Tasks tasks = Tasks::of(kSpec, p.groups, p.rows, p.columns);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (u32 task = blockIdx.x; task < tasks.count(); task += gridDim.x) {
    const auto number = static_cast<i32>(task % tasks.bands);
    const auto first = static_cast<i32>(task / tasks.bands % tasks.strips) * kStripSquares * kSide;
    const auto matrix = static_cast<i32>(kSpec.grouped ? 0 : task / tasks.bands / tasks.strips);
    const Band band = kSpec.grouped ? find_band({p.offsets, p.groups, p.rows}, number)
                                    : Band::of(matrix, 0, p.rows, 0, number);
    if (band.group >= p.groups) continue;
    const Matrix x = kSpec.grouped ? Matrix{p.x.first} : p.x.matrix(kSpec.input, matrix);
#pragma unroll kBlocksPerSm == 3 ? kStripSquares : 1
    for (int square = 0; square < kStripSquares; ++square) {
      const i32 column = first + square * kSide;
      if (column >= p.columns) break;
      Patch<kSpec> patch(p, matrix, band, column);
      patch.load(p, x);
      patch.store(p, band);
    }
  }
}

}  // namespace moiety::squares
