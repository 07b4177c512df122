// Copies each token to the rows of its slots, bit for bit. A warp takes one slot, and zeroes the row of the
// same number if no slot has it.
#include "configuration.h"  // generated: kSpec
#include "kernels/common/steps/moe_launch.h"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety {

template <class Unit>
MOIETY_DEVICE void spread_slot(const SpreadParams& p, u32 slot) {
  constexpr int kLength = sizeof(Unit) / bytes_of(kSpec.type);
  const auto at = [](const Matrix& matrix, u32 row, i32 column) -> Unit& {
    return *reinterpret_cast<Unit*>(matrix.address(kSpec.type, row, column));
  };
  const bool sorted = p.row_of_slot != nullptr;
  const i32 row = sorted ? p.row_of_slot[slot] : static_cast<i32>(slot);
  const u32 token = slot / p.top_k;
  const bool unused = sorted && slot >= static_cast<u32>(*p.used_rows);
  constexpr int kBatch = 4;  // loads in flight
  for (i32 first = lane_index() * kLength; first < p.columns; first += kBatch * kWarpSize * kLength) {
    Unit units[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      units[i] = at(p.x, token, lesser(first + i * kWarpSize * kLength, p.columns - kLength));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const i32 column = first + i * kWarpSize * kLength;
      if (column >= p.columns) break;
      if (row >= 0) at(p.out, row, column) = units[i];
      if (unused) at(p.out, slot, column) = Unit{};
    }
  }
}

MOIETY_DEVICE void spread(const SpreadParams& p, u32 slot) {
  if constexpr (kSpec.vectorized) {
    spread_slot<uint4>(p, slot);
  } else if constexpr (kSpec.type == DType::fp32) {
    spread_slot<u32>(p, slot);
  } else {
    spread_slot<u16>(p, slot);
  }
}

extern "C" __global__ void __launch_bounds__(kRowKernelThreads)
    moiety_spread(const __grid_constant__ SpreadParams p) {
  const u32 slot = blockIdx.x * kRowKernelWarps + warp_index();
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  if (slot < static_cast<u32>(p.tokens * p.top_k)) spread(p, slot);
}

extern "C" __global__ void __launch_bounds__(kCappedRowKernelThreads, 1)
    moiety_spread_capped(const __grid_constant__ SpreadParams p) {
  const u32 slots = p.tokens * p.top_k;
  const u32 warps = gridDim.x * kCappedRowKernelWarps;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  for (u32 slot = blockIdx.x * kCappedRowKernelWarps + warp_index(); slot < slots; slot += warps)
    spread(p, slot);
}

}  // namespace moiety
