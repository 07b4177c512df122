// A warp's part of a tile in the families that multiply by mma.sync, and how it reads that from a stage.
//
// Warps form a grid. One takes the same 16 or 32 rows of both blocks of a panel, and every `token_warps`th
// step of tokens, so that a narrow tile still keeps all of them busy.
#pragma once

#include "configuration.h"  // generated: kSpec and kTactic
#include "kernels/common/tiles/operand_tile.h"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/grid.cuh"
#include "kernels/ptx/mma.cuh"

namespace moiety::warp_tile {

using namespace operand_tile;

constexpr bool kWeightsAreMMajor = kSpec.w_storage == Storage::column_major;
constexpr int kInstructionRows = 16;
constexpr int kInstructionDepth = 16;
constexpr int kWarpRows = kTactic.warp_rows();
constexpr int kRowFragments = kBlocks * kWarpRows / kInstructionRows;
constexpr int kWarpSteps = kTactic.max_tokens / kTokenStep / kTactic.token_warps;
constexpr int kSheetDepth = kTactic.row_bytes / kElementBytes;

// Like `swizzled`, for the tactic's K-major rows. Two of half the length count as one.
MOIETY_DEVICE u32 sheet_place(u32 row, u32 vector) {
  if constexpr (kTactic.row_bytes == kRowBytes) return swizzled(row, vector);
  return row * kTactic.row_bytes + (vector ^ row / 2 % 4) * kVectorBytes;
}

// [step of tokens][its two halves][fragment of weight rows]; see ptx::mma.
using Sums = float[kWarpSteps][2][kRowFragments][4];

// Offsets in shared memory.
struct StageParts {
  u32 weights, tokens, scales;
};

// A warp's part of a tile.
struct Share {
  int row_warp, first_position, first_token;
  // M-major weights have more addresses than there are registers to hold from tile to tile.
  u32 lane = kWeightsAreMMajor ? ptx::fresh_thread_index() % kWarpSize : lane_index();

  explicit MOIETY_DEVICE Share(int warp) : row_warp(warp % kTactic.row_warps) {
    const int row = row_warp * kWarpRows;
    first_position = kSpec.transposed ? kBlocks * row : row / kBlockRows * kPanelRows + row % kBlockRows;
    first_token = kTactic.token_warps == 1 ? 0 : warp / kTactic.row_warps * kTokenStep;
  }

  // Where in the tile the warp's `row`th weight row lies: it has kWarpRows of one block, then of the other.
  MOIETY_DEVICE int position(int row) const {
    return first_position + row / kWarpRows * block_stride(kSpec) + row % kWarpRows;
  }
  MOIETY_DEVICE int token(int step) const { return first_token + step * kTactic.token_warps * kTokenStep; }
  MOIETY_DEVICE int steps(const Tile& tile) const {
    return ceil_div(greater(tile.rows - first_token, 0), kTactic.token_warps * kTokenStep);
  }
};

MOIETY_DEVICE ptx::Fragment load_weights(u32 weights, const Share& share, int fragment, int k) {
  const u32 lane = share.lane;
  const int row = fragment * kInstructionRows;
  if constexpr (kWeightsAreMMajor) {
    constexpr int kBytes = kSheetDepth * kRowBytes;  // of a block
    const u32 block = share.first_position / kBlockRows * kBytes;
    const u32 first =
        swizzled(lane / 16 * 8 + lane % 8, share.first_position % kBlockRows / 8 + lane / 8 % 2);
    const u32 place = block + (first ^ row % kWarpRows * kElementBytes) + row / kWarpRows * kBytes;
    return ptx::load_fragment<true>(shared_at(weights + place + k * kRowBytes));
  } else {
    const u32 first = sheet_place(share.first_position + lane % 16, lane / 16);
    const u32 place =
        (first ^ k * kElementBytes) + (share.position(row) - share.first_position) * kTactic.row_bytes;
    return ptx::load_fragment<false>(shared_at(weights + place));
  }
}

MOIETY_DEVICE ptx::Fragment load_tokens(u32 tokens, const Share& share, int step, int k) {
  const u32 lane = share.lane;
  const u32 first = sheet_place(share.first_token + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  const u32 place = (first ^ k * kElementBytes) + (share.token(step) - share.first_token) * kTactic.row_bytes;
  return ptx::load_fragment<false>(shared_at(tokens + place));
}

// A warp's operands for one instruction's depth of K, over its first `kSteps` steps of tokens.
template <int kSteps>
struct Operands {
  ptx::Fragment weights[kRowFragments], tokens[kSteps];

  MOIETY_DEVICE void load(const StageParts& stage, const Share& share, int k) {
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) weights[i] = load_weights(stage.weights, share, i, k);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) tokens[step] = load_tokens(stage.tokens, share, step, k);
  }

  MOIETY_DEVICE void multiply(Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2 * kSteps; ++half) {
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
        ptx::mma<kSpec.input>(sums[half / 2][half % 2][i], weights[i],
                              tokens[half / 2].matrices + half % 2 * 2);
      }
    }
  }
};

}  // namespace moiety::warp_tile
