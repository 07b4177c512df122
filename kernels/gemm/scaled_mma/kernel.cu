// Grouped GEMM for SM120 and SM121: persistent, warp-specialised, with weights on mma's M side and tokens on
// its N side.
//
//   warp 0           draws tiles, pushes them to the tile queue, and loads their weights by TMA
//   warps 1 to 3     load the tokens: one warp by TMA, or all three by cp.async when rows are gathered;
//                    and their scales, by cp.async
//   warps 4 to 11    each multiply 32 weight rows by every other step of the tokens, and store the result
//
// Every role pops every tile from the queue, and walks the same ring of stages; see device/channels.cuh. The
// ring takes all of shared memory. So the consumers keep a tile's last stage, meet at a barrier, and pass
// their sums through it. Meanwhile the other stages fill with the next tile.
#include "kernels/gemm/scaled_mma/load.cuh"
#include "kernels/gemm/scaled_mma/multiply.cuh"
#include "kernels/gemm/warp_store.cuh"
#include "kernels/gemm/zero_tail.cuh"
#include "kernels/lora/warp_expand.cuh"
#include "kernels/ptx/registers.cuh"

namespace moiety::scaled_mma {

static_assert(kTactic.warps() * sizeof(Slice) <= kSlicesBytes);

// An even share of the registers is too few for the widest tile's sums, so the loaders hand some over.
constexpr int kLoaderRegisters = 72;
constexpr int kConsumerRegisters = ptx::grown_registers(kEvenRegisters, kLoaderRegisters, kConsumers);

MOIETY_DEVICE void produce(const Launch& launch, int warp) {
  const GemmParams& p = launch.routed().params;
  if (warp == 0) {
    if constexpr (kSpec.is_up()) prefetch_likely_weights(launch);
    if (!p.only_x_pending) ptx::wait_for_previous_kernel();
    return schedule_and_load_weights(launch);
  }
  // Waiting comes first, so that the next kernel can count on everything before this one being complete.
  ptx::wait_for_previous_kernel();
  if (kSpec.is_up() || p.progress == nullptr) ptx::allow_next_kernel();
  if constexpr (kSpec.gather) {
    gather_tokens(launch, warp - 1);
  } else if (warp == 1) {
    load_tokens(launch);
    // A down GEMM allows the combine only now. Its small blocks would otherwise all crowd onto the first SM
    // that falls free.
    ptx::allow_next_kernel();
  } else if constexpr (kScaleWarps > 0) {
    load_scales<kScaleWarps>(launch, warp - 2);
  }
}

// The epilogue of a gradient waits for each row that it reads. This has them in L2 by then.
MOIETY_DEVICE void prefetch_preactivation(const GemmParams& p, const Tile& tile) {
  constexpr int kRowLanes = 4;  // each with its own cache lines in any gate layout
  const int thread = ptx::fresh_thread_index() - kWarpgroupThreads;
  const i32 column = tile.first_column + thread % kRowLanes * (kPanelRows / kRowLanes);
  const VectorStore<kWarpRows, false> columns(p, tile.group, column);
#pragma unroll 1
  for (int row = thread / kRowLanes; row < tile.rows; row += kTactic.warps() * kWarpSize / kRowLanes)
    columns.prefetch(tile.first_row + row);
}

// Consumers need not wait for the previous kernel: they touch its outputs only after a loader has been let
// in.
MOIETY_DEVICE void consume(const Launch& launch, const lora::Argument& lora, int warp) {
  TileQueue queue;
  Stage stage;
  Tile tile = queue.pop();
  for (; tile.group >= 0; tile = queue.pop()) {
    const GemmParams& p = launch.of(tile).params;
    const Share share(warp);
    if constexpr (kSpec.gradient.present) prefetch_preactivation(p, tile);
    prefetch_lora(lora, p, tile);
    Sums sums = {};
    multiply(sums, stage, share, p, tile);
    add_lora(sums, lora, p, tile, share);
    ptx::sync_threads(1, kTactic.warps() * kWarpSize);
    store_tile(sums, p, tile, share, reinterpret_cast<Slice*>(shared_memory + stage.parts().weights)[warp]);
    stage.release();
    stage.advance();
  }
  ptx::wait_for_previous_kernel();
  zero_tail(kSpec, launch.routed().params, tile.first_row, warp, kTactic.warps());
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moiety_gemm_scaled_mma(const __grid_constant__ Launch launch,
                           const __grid_constant__ lora::Argument lora) {
  if (threadIdx.x == 0) {
    Stage::init_barriers();
    TileQueue::init_barriers();
  }
  if (threadIdx.x == kWarpSize) {
#pragma unroll
    for (const Arguments& args : launch.parts) {
      ptx::prefetch(args.weights);
      if (kBlockScaled) ptx::prefetch(args.weight_scales);
      if (!kSpec.gather) ptx::prefetch(args.tokens);
    }
  }
  ptx::fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    if constexpr (kTactic.moves_registers()) ptx::shrink_registers<kLoaderRegisters>();
    produce(launch, warp);
  } else {
    if constexpr (kTactic.moves_registers()) ptx::grow_registers<kConsumerRegisters>();
    consume(launch, lora, warp - kWarpgroupWarps);
  }
}

}  // namespace moiety::scaled_mma
