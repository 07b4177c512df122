// Grouped GEMM for SM90: persistent, warp-specialised, with weights on wgmma's M side and tokens on its N
// side; but see flipped.cuh.
//
//   warp 0           draws tiles, pushes them to the tile queue, and loads their weights by TMA;
//                    and a gradient's preactivation
//   warps 1 to 3     load the tokens: one warp by TMA, or all three by cp.async when rows are gathered;
//                    and the scales of an FP8 product, by cp.async
//   warpgroups 1, 2  each multiply 128 weight rows by all of a tile's tokens, and store the result
//
// Every role pops every tile from the queue, and walks the same ring of stages; see device/channels.cuh. A
// layer's down GEMM starts before its up GEMM has ended; see handover.cuh.
//
// In a pair of blocks, block 0 draws for both. They split a tile's tokens, and each loads half of its weights
// into both. Where tiles are few and long, a cluster splits K instead; see split_sums.cuh.
#include "kernels/gemm/wgmma/fp8_store.cuh"
#include "kernels/gemm/wgmma/gradient_store.cuh"
#include "kernels/gemm/wgmma/load.cuh"
#include "kernels/gemm/wgmma/split_sums.cuh"
#include "kernels/gemm/wgmma/thread_store.cuh"
#include "kernels/gemm/wgmma/tma_store.cuh"
#include "kernels/gemm/zero_tail.cuh"
#include "kernels/lora/expand.cuh"
#include "kernels/ptx/grid.cuh"
#include "kernels/ptx/registers.cuh"

namespace moiety::wgmma {

// With several consumers on an SM, an even share of its registers is too few for the sums, so the loaders
// hand over what they can spare. With one there are enough for all.
constexpr bool kMovesRegisters = kTactic.moves_registers();
constexpr bool kLacksRegisters =
    kTactic.consumers == 1 && (kTactic.scales_sums || kTactic.blocks_per_sm == 3);
constexpr int kLoaderRegisters = !kSpec.gather                               ? 40
                                 : kLacksRegisters                           ? 48
                                 : kTactic.flipped && kTactic.consumers == 2 ? 72
                                                                             : 56;
constexpr int kConsumerRegisters =
    ptx::grown_registers(kTactic.even_registers(), kLoaderRegisters, kTactic.consumers);

MOIETY_DEVICE void produce(const Launch& launch, const lora::Argument& lora, int warp) {
  const GemmParams& p = launch.routed().params;
  if (warp == 0) {
    if constexpr (kSpec.is_up() && !kSpec.transposed) prefetch_likely_weights(launch);
    if (!p.only_x_pending) ptx::wait_for_previous_kernel();
    schedule_and_load_weights(launch);
  } else if constexpr (kSpec.gather) {
    ptx::wait_and_allow_next_kernel();
    gather_tokens(launch, lora, warp - 1);
  } else if (warp == 1 || kLoadsScales) {
    // A down GEMM allows the combine only when few tiles are left. Its small blocks would otherwise all crowd
    // onto the first SM that falls free.
    if (kSpec.is_up() || p.progress == nullptr) ptx::wait_and_allow_next_kernel();
    if (warp == 1) {
      load_tokens(launch, lora);
    } else if constexpr (kLoadsScales) {
      load_scales(launch, warp - 2);
    }
    ptx::wait_and_allow_next_kernel();
  }
}

using Store =
    Either<kSpec.requantizes, Fp8Store,
           Either<kTactic.slices == 0, ThreadStore, Either<kTactic.flipped, FlippedTmaStore, TmaStore>>>;

// A warp's part of its consumer's sums, to which an adapter adds.
struct LoraShare {
  static constexpr int kFragments = kBlocks, kHalves = kTactic.max_tokens / lora::kHalfRows;

  static MOIETY_DEVICE int position(int block) {
    return block * kBlockStride + ptx::fresh_thread_index() % kWarpgroupThreads / kWarpSize * kWarpStride;
  }
  static MOIETY_DEVICE int token(int half) { return half * lora::kHalfRows; }
};
static_assert(!kTactic.flipped || !kSpec.lora.present());

// Consumers need not wait for the previous kernel: they touch global memory only after a loader has been let
// in.
MOIETY_DEVICE void consume(const Launch& launch, const lora::Argument& lora, int warp) {
  const int consumer = warp / kWarpgroupWarps;
  TileQueue queue;
  Stage stage;
  Store store(consumer);
  Sums sums = {};
  Tile tile = queue.pop();
  for (; tile.group >= 0; tile = queue.pop()) {
    const Arguments& args = launch.of(tile);
    const GemmParams& p = args.params;
    tile.first_column += consumer * kConsumerColumns;
    multiply(sums, stage, consumer, p, tile);
    if constexpr (kKParts > 1) {
      add_split_sums(sums, queue.popped() - 1);
      if (k_part() != 0) continue;
    }
    if (tile.rows > 0 && (tile.first_column < p.columns || kSpec.requantizes)) {
      lora::Expansion(lora, p, tile, LoraShare{}).add_to([&](int half, int block) {
        return sums[block] + 4 * half;
      });
      if constexpr (!kTactic.feeds_gradient) store.store(args, tile, sums);
    }
    if constexpr (kTactic.feeds_gradient) GradientStore<>::store(p, tile, sums, consumer, stage);
    if (kSpec.is_up() && queue.popped() == 1 && p.progress != nullptr) count_outputs(p, tile);
  }
  ptx::wait_for_previous_kernel();
  zero_tail(kSpec, launch.routed().params, tile.first_row, warp, kTactic.consumers * kWarpgroupWarps);
  Store::drain();
}

extern "C" __global__ void __launch_bounds__(kTactic.threads(), kTactic.blocks_per_sm)
    moiety_gemm_wgmma(const __grid_constant__ Launch launch, const __grid_constant__ lora::Argument lora) {
  if (threadIdx.x == 0) {
    Stage::init_barriers();
    TileQueue::init_barriers();
    if constexpr (kKParts > 1) Inbox::init_barriers();
  }
  if (threadIdx.x == kWarpSize) {
#pragma unroll
    for (const Arguments& args : launch.parts) {
      ptx::prefetch(args.weights);
      if (!kSpec.gather) ptx::prefetch(args.tokens);
      if ((kTactic.slices > 0 && !kSpec.requantizes) || kTactic.feeds_gradient) ptx::prefetch(args.out);
    }
  }
  if constexpr (kSpec.x_zipped) fp8::fill_tables<kSpec.codes, kSpec.form>(kShared.tables);
  ptx::fence_async_proxy();
  sync_all_blocks<kTactic.cluster>();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    if constexpr (kMovesRegisters) ptx::shrink_registers<kLoaderRegisters>();
    produce(launch, lora, warp);
  } else {
    if constexpr (kMovesRegisters) ptx::grow_registers<kConsumerRegisters>();
    consume(launch, lora, warp - kWarpgroupWarps);
  }
  // A block's barriers must outlive its partners' arrivals on them.
  if constexpr (kTactic.cluster > 1) ptx::sync_cluster();
}

}  // namespace moiety::wgmma
