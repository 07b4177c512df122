// Grouped GEMM for SM100 and SM103: persistent and warp-specialised, with weights on the MMA's M side and
// tokens on its N side. N is a field of the instruction, so one loop serves every width of tile.
//
//   warp 0           draws tiles, pushes them to the tile queue, and loads their weights by TMA
//   warp 1           owns the tensor memory, and starts the products
//   warps 2 and 3    load the tokens: by TMA, or by cp.async when rows are gathered; and any scales
//   finishers        one or two warpgroups, which store a tile while the next is being multiplied
//   decoders         two warpgroups, if weights must be dequantized
//
// Every role pops every tile from the queue. See pipeline.cuh for the barriers between them.
#include "kernels/gemm/tcgen05/decode.cuh"
#include "kernels/gemm/tcgen05/finish.cuh"
#include "kernels/gemm/tcgen05/load.cuh"
#include "kernels/ptx/registers.cuh"

namespace moiety::tcgen05 {

constexpr int kWeightWarp = 0, kProductWarp = 1, kFirstTokenWarp = 2;
constexpr int kFirstFinisherWarp = kWarpgroupWarps, kFirstDecoderWarp = kFirstFinisherWarp + kFinisherWarps;

constexpr int kLoaderRegisters = 88;
constexpr int kFinisherRegisters =
    ptx::grown_registers(kTactic.even_registers(kSpec), kLoaderRegisters, kTactic.finishers);

// The first warpgroup's roles.
MOIETY_DEVICE void feed(const Launch& launch, ptx::TensorAddress memory, int warp) {
  const GemmParams& p = launch.routed().params;
  if (warp == kWeightWarp) {
    if constexpr (kSpec.is_up()) prefetch_likely_weights(launch);
    if (!p.only_x_pending) ptx::wait_for_previous_kernel();
    schedule_and_load_weights(launch);
  } else if (warp == kProductWarp) {
    if (Team::rank() == 0) {
      multiply_tiles(launch, memory);
    } else {
      relay_stages(launch);
    }
  } else if (warp == kFirstTokenWarp || kSpec.gather || kLoadsScales) {
    ptx::wait_for_previous_kernel();
    // A down GEMM allows the combine only when few tiles are left. Its small blocks would otherwise all crowd
    // onto the first SM that falls free.
    if (kSpec.is_up() || p.progress == nullptr) ptx::allow_next_kernel();
    load_tokens(launch, warp - kFirstTokenWarp);
    ptx::allow_next_kernel();
  }
}

MOIETY_DEVICE void play_role(const Launch& launch, const lora::Argument& lora, ptx::TensorAddress memory,
                             int warp) {
  if (warp < kFirstFinisherWarp) {
    if constexpr (kTactic.moves_registers(kSpec)) ptx::shrink_registers<kLoaderRegisters>();
    feed(launch, memory, warp);
  } else if (warp < kFirstDecoderWarp) {
    if constexpr (kTactic.moves_registers(kSpec)) ptx::grow_registers<kFinisherRegisters>();
    ptx::wait_for_previous_kernel();
    finish_tiles(launch, lora, memory, warp - kFirstFinisherWarp);
  } else if constexpr (decodes(kSpec)) {
    decode_tiles(launch, memory, warp - kFirstDecoderWarp);
  }
}

extern "C" __global__ void __launch_bounds__(kTactic.threads(kSpec), 1)
    moiety_gemm_tcgen05(const __grid_constant__ Launch launch, const __grid_constant__ lora::Argument lora) {
  if (threadIdx.x == 0) {
    Stage::init_barriers();
    Slot::init_barriers();
    SumBuffer::init_barriers();
    TileQueue::init_barriers();
  }
  if (threadIdx.x == kFirstTokenWarp * kWarpSize) {
#pragma unroll
    for (const Arguments& args : launch.parts) {
      ptx::prefetch(args.weights);
      if (!kSpec.gather) ptx::prefetch(args.tokens);
    }
  }
  const int warp = warp_index();
  const ptx::TensorAddress memory = Team::take_tensor_memory(warp == kProductWarp, kShared.tensor_address);
  play_role(launch, lora, memory, warp);
  Team::free_tensor_memory(warp == kProductWarp, memory);
}

}  // namespace moiety::tcgen05
