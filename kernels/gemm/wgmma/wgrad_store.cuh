// The epilogue of the wgmma wgrad. Each consumer warpgroup runs its own.
#pragma once

#include "kernels/device/slices.cuh"
#include "kernels/gemm/wgmma/wgrad_plan.h"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/wgrad/task.cuh"

namespace moiety::wgrad {

// A thread's part of [64 of m][n]; see ptx::Wgmma.
using Sums = float[WgmmaTactic::kTileN / 2];

// 16-bit outputs go by TMA. Threads store the others, and partial sums, straight from their registers.
class Store {
 public:
  explicit MOIETY_DEVICE Store(int consumer) : ring_(consumer) {}

  // `task` is the consumer's own part.
  MOIETY_DEVICE void store(const Arguments& args, const Task& task, const Sums& sums) {
    if (kTactic.slices > 0 && task.segment.partial < 0) return store_by_tma(args, task, sums);
    const int thread = ptx::fresh_thread_index() % kWarpgroupThreads;
    constexpr int kBatch = kTactic.slices > 0 ? 8 : 16;
#pragma unroll
    for (int first = 0; first < WgmmaTactic::kTileN / 2; first += kBatch) {
      store_sums<kBatch>(args, task, sums + first, [&](int i) {
        return int2{thread / kWarpSize * 16 + i / 2 % 2 * 8 + thread % kWarpSize / 4,
                    (first + i) / 4 * 8 + thread % 4 * 2 + i % 2};
      });
    }
  }

  static MOIETY_DEVICE void drain() { Ring::drain(); }

 private:
  using Ring = SliceRing<greater(kTactic.slices, 2)>;

  MOIETY_DEVICE void store_by_tma(const Arguments& args, const Task& task, const Sums& sums) {
    const int2 expert = ptx::expert_digits(args.out, task.segment.group);
    ring_.wait_until_free();
#pragma unroll
    for (int first = 0; first < WgmmaTactic::kTileN; first += kBoxColumns) {
      const u32 slice = shared_at(kTactic.staging() + ring_.index() * WgmmaTactic::kBoxBytes);
      fill_slice(slice, sums + first / 2);
      const i32 m = task.first_m, n = task.first_n + first;
      const bool last = first + kBoxColumns == WgmmaTactic::kTileN || n + kBoxColumns >= args.n;
      ring_.send(last, [&] {
        ptx::store_box(args.out_map,
                       runs_along_m(kSpec) ? int4{m, n, expert.x, expert.y} : int4{n, m, expert.x, expert.y},
                       slice);
      });
      if (last) return;
    }
  }

  // One instruction stores a warp's 16 of m by 16 of n.
  static MOIETY_DEVICE void fill_slice(u32 slice, const float* sums) {
    const int lane = lane_index(), warp = static_cast<int>(threadIdx.x) / kWarpSize % kWarpgroupWarps;
#pragma unroll
    for (int step = 0; step < kBoxColumns / 16; ++step) {
      const auto pair = [&](int i) {
        return pack(kSpec.output, sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
      };
      const u32 matrices[] = {pair(0), pair(1), pair(2), pair(3)};
      if constexpr (runs_along_m(kSpec)) {
        ptx::store_transposed(slice + swizzled(16 * step + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
                              matrices);
      } else {
        ptx::store_matrices(slice + swizzled(16 * warp + lane % 16, 2 * step + lane / 16), matrices);
      }
    }
  }

  Ring ring_;
};

}  // namespace moiety::wgrad
