// One pass of moving quantized weights. A block takes a tile of tasks at a time, and a thread one task of it.
#include "kernels/common/formats/transfer.h"
#include "kernels/ptx/grid.cuh"

namespace moiety::transfer {

extern "C" __global__ void __launch_bounds__(kThreads, 3) moiety_transfer(const __grid_constant__ Params p) {
  const i32 rows = p.task_rows(), columns = p.task_columns();
  const i32 tiles_across = ceil_div(columns, kTileColumns);
  const i64 tiles = tiles_of(p);
  const auto thread = static_cast<i32>(threadIdx.x);
  ptx::wait_for_previous_kernel();
  for (i64 number = blockIdx.x; number < tiles * p.window.experts; number += gridDim.x) {
    const i64 tile = number % tiles;
    const Task task{static_cast<i32>(number / tiles),
                    static_cast<i32>(tile / tiles_across) * kTileRows + thread / kTileColumns,
                    static_cast<i32>(tile % tiles_across) * kTileColumns + thread % kTileColumns};
    if (task.row < rows && task.column < columns) run(p, task);
  }
}

}  // namespace moiety::transfer
