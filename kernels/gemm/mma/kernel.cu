// Grouped GEMM for SM75 and later: persistent, with weights on mma's M side and tokens on its N side.
//
// All warps have one role. The block multiplies one stage of a ring while it refills another: by cp.async,
// or on SM75 through registers. During a tile's last stages it loads the first ones of the next tile, and the
// epilogue borrows the one stage that is free.
#include "kernels/gemm/mma/multiply.cuh"
#include "kernels/gemm/mma/rounded_store.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/gemm/warp_store.cuh"
#include "kernels/gemm/zero_tail.cuh"
#include "kernels/lora/warp_expand.cuh"
#include "kernels/ptx/counter.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::mma {

// A tile that waits through a main loop. It takes one register, since each lane keeps one of its words.
class ParkedTile {
 public:
  MOIETY_DEVICE void put(const Tile& tile) {
    u32 words[kWords];
    memcpy(words, &tile, sizeof tile);
    const int lane = ptx::fresh_thread_index() % kWarpSize;
#pragma unroll
    for (int i = 0; i < kWords; ++i) word_ = i == 0 || lane == i ? words[i] : word_;
  }

  // A reduction, unlike a shuffle, leaves no doubt in ptxas that all lanes agree. With any doubt, the main
  // loop loses its uniform registers.
  MOIETY_DEVICE Tile take() const {
    u32 words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = max_of_lanes(lane_index() == i ? word_ : 0);
    Tile tile;
    memcpy(&tile, words, sizeof tile);
    return tile;
  }

 private:
  static constexpr int kWords = sizeof(Tile) / sizeof(u32);

  u32 word_ = 0;
};

// Thread 0's `value`, which is reduced for the same reason.
MOIETY_DEVICE u32 first_thread(u32 value, const Ring& ring) {
  u32& word = ring.borrow<u32>();
  if (threadIdx.x == 0) word = value;
  __syncthreads();
  value = word;
  __syncthreads();
  return max_of_lanes(value);
}

MOIETY_DEVICE void store(const Sums& sums, const GemmParams& p, const Tile& tile, const Share& share,
                         int warp, const Ring& ring) {
  if constexpr (kTactic.rounds_first) {
    RoundedOutputs(sums, p, tile, share).store(ring.borrow<RoundedOutputs::Slice[kTactic.warps()]>()[warp]);
  } else {
    store_tile(sums, p, tile, share, ring.borrow<Slice[kTactic.warps()]>()[warp]);
  }
  __syncthreads();
}

// Takes `tile` and all those that the block draws after it. Returns the mark of their end.
MOIETY_DEVICE Tile compute_tiles(const Joined<GemmParams>& gemms, const lora::Argument& lora,
                                 Schedule& schedule, Tile tile, int warp) {
  u32* const counter = gemms.routed().tile_counter;
  u32 number = blockIdx.x;
  const auto draw = [&] {
    if (threadIdx.x == 0 && counter != nullptr) number = ptx::count_up(counter);
  };
  Ring ring(gemms.of(tile), tile);
  do {
    const GemmParams& p = gemms.of(tile);
    const Share share(warp);
    Sums sums = {};
    prefetch_lora(lora, gemms.routed(), tile);

    // The next tile is drawn as late as can be, which evens out the blocks' work. One stage hides the round
    // trip to the counter.
    constexpr int kTurn = Ring::kLead, kDraw = kTurn + 1;
    int left = Ring::stages_of(p);
    if (left < kDraw) draw();
    ParkedTile parked;
#pragma unroll 1
    while (left > 0) {
      if (left == kDraw) draw();
      if (left == kTurn) {
        number = gridDim.x + first_thread(number, ring);
        const Tile next = schedule.tile(number);
        parked.put(next);
        if (next.group >= 0) ring.turn_to(gemms.of(next), next);
      }
      const int rest = left > kDraw ? kDraw : left > kTurn ? kTurn : 0;
      multiply(sums, share, ring, p, tile, left, rest);
      left = rest;
    }

    if (has_sum_factors(kSpec, p, tile.group)) apply_factors(sums, p, tile, share);
    add_lora(sums, lora, gemms.routed(), tile, share);
    store(sums, p, tile, share, warp, ring);
    tile = parked.take();
  } while (tile.group >= 0);
  Ring::drain();
  return tile;
}

extern "C" __global__ void __launch_bounds__(kTactic.threads(), kTactic.blocks_per_sm)
    moiety_gemm_mma(const __grid_constant__ Joined<GemmParams> gemms,
                    const __grid_constant__ lora::Argument lora) {
  const int warp = warp_index();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Schedule schedule(gemms.routed(), gemms.shared(), tile_shape(kSpec, kTactic));
  Tile tile = schedule.tile(blockIdx.x);
  if (tile.group >= 0) tile = compute_tiles(gemms, lora, schedule, tile, warp);
  zero_tail(kSpec, gemms.routed(), tile.first_row, warp, kTactic.warps());
}

}  // namespace moiety::mma
