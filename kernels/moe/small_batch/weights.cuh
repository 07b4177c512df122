// The weights in one stage of a warp's ring, for each way that they can lie in memory. Every kind has
//
//   load      starts the copies, with no branch among them: that would make each wait for the one before
//   multiply  gives their products with the stage's tokens
#pragma once

#include "kernels/common/banks.h"
#include "kernels/device/decode.cuh"
#include "kernels/device/either.cuh"
#include "kernels/moe/small_batch/work.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace moiety::small_batch {

// A lane's part of [weight row][token]; see ptx::mma.
struct alignas(kVectorBytes) Sums {
  float values[4];

  static MOIETY_DEVICE u32 row(int i) { return lane_index() / 4 + i / 2 * 8; }
  static MOIETY_DEVICE int token(int i) { return lane_index() % 4 * 2 + i % 2; }

  MOIETY_DEVICE Sums operator+(const Sums& other) const {
    const float* b = other.values;
    return {{values[0] + b[0], values[1] + b[1], values[2] + b[2], values[3] + b[3]}};
  }
};

constexpr bool kAlternates = kGated && kSpec.layout == GateLayout::interleaved;

// The weight row that goes to row `row` of a stage. Within a strip, both the gates and the ups are evenly
// spaced.
MOIETY_DEVICE i32 weight_row(const GemmParams& p, Run columns, u32 row) {
  const GateRows first = weight_rows_of(kSpec, static_cast<i32>(columns.first), p.columns);
  return (row < kStripColumns ? first.gate : first.up) +
         static_cast<i32>(row % kStripColumns) * (kAlternates ? 2 : 1);
}

// Where a stage lies in shared memory, as offsets.
struct Stage {
  u32 weights;
  u32 last_token;

  // `vector` has a part that varies by lane, below 8. Kept out of the swizzle, the rest becomes an immediate.
  MOIETY_DEVICE u32 token_vector(u32 token, u32 vector, u32 lane_part) const {
    return weights + weight_bytes(kSpec) +
           swizzled<kRowBytes>(lesser(token, last_token), vector % 8 + lane_part) +
           vector / 8 * kCacheLineBytes;
  }

  // Two operands of mma, from vector `vector` on.
  MOIETY_DEVICE ptx::Fragment tokens(u32 vector) const {
    return ptx::load_fragment<false>(shared_at(token_vector(lane_index() % 8, vector, lane_index() / 8)));
  }
};

struct WideWeights {
  static MOIETY_DEVICE void load(const GemmParams& p, i32 expert, Run columns, i32 first_k, Stage stage) {
    const Matrix w = p.w.matrix(kSpec.input, expert);
    const i32 k = first_k + lane_index() * (kVectorBytes / kElementBytes);
    const u16* from = nullptr;
#pragma unroll
    for (u32 row = 0; row < kRows; ++row, from += w.row_stride * (kAlternates ? 2 : 1)) {
      if (row % kStripColumns == 0)
        from = static_cast<const u16*>(w.data) + weight_row(p, columns, row) * w.row_stride + k;
      ptx::copy_vector<false>(shared_at(stage.weights + swizzled<kRowBytes>(row, lane_index())), from,
                              k >= p.k || row % kStripColumns >= columns.length);
    }
  }

  static MOIETY_DEVICE Sums multiply(const GemmParams& /*p*/, Stage stage) {
    const u32 lane = lane_index();
    Sums chains[2] = {};  // neither waits for the other's instructions
#pragma unroll
    for (u32 vector = 0; vector < kRowBytes / kVectorBytes; vector += 4) {
      const ptx::Fragment tokens = stage.tokens(vector);
#pragma unroll
      for (u32 half = 0; half < 4; half += 2) {
        const u32 place =
            swizzled<kRowBytes>(lane % 16, vector % 8 + half + lane / 16) + vector / 8 * kCacheLineBytes;
        ptx::mma<kSpec.input>(chains[half / 2].values,
                              ptx::load_fragment<false>(shared_at(stage.weights + place)),
                              tokens.matrices + half);
      }
    }
    return chains[0] + chains[1];
  }
};

// FP8 as it lies in a file, followed by [block][row] scales. x stays in 16 bits: with so few tokens, decoding
// the weights costs less than a launch to quantize it. A lane takes 16 adjacent columns of both operands at a
// time, which only reorders the sum.
struct Fp8Weights {
  static constexpr bool kHasScales = kSpec.form.arrangement == Arrangement::fp8_blocks;
  static constexpr u32 kRowVectors = kDepth / kVectorBytes;
  static constexpr u32 kScales = kRows * kDepth;
  static constexpr u32 kBlocks = kDepth / kFp8Block;

  // Four lanes read half a line of each row, so odd rows swap their halves.
  static MOIETY_DEVICE u32 place(u32 row, u32 vector) {
    return row * kDepth + (vector ^ row % 2 * 4) * kVectorBytes;
  }

  static MOIETY_DEVICE void load(const GemmParams& p, i32 expert, Run columns, i32 first_k, Stage stage) {
    const Matrix w = p.w.matrix(kSpec.codes, expert);
    const u32 half = lane_index() / kRowVectors;
    const u32 vector = lane_index() % kRowVectors;
    const i32 k = first_k + static_cast<i32>(vector) * kVectorBytes;
    const u8* from = nullptr;
#pragma unroll
    for (u32 row = 0; row < kRows; row += 2, from += w.row_stride * (kAlternates ? 4 : 2)) {
      if (row % kStripColumns == 0)
        from = static_cast<const u8*>(w.data) + weight_row(p, columns, row + half) * w.row_stride + k;
      ptx::copy_vector<false>(shared_at(stage.weights + place(half, vector) + row * kDepth), from,
                              k >= p.k || row % kStripColumns + half >= columns.length);
    }
    if constexpr (kHasScales) {
      const Grid& grid = p.w_scales.scales;
      const i32 row = lesser(weight_row(p, columns, lane_index() % kRows), p.n - 1);
      const i32 block = lesser(first_k / kFp8Block + lane_index() / kRows, grid.columns - 1);
      ptx::copy_word(shared_at(stage.weights + kScales + lane_index() * sizeof(float)),
                     static_cast<const float*>(grid.data) + grid.start_of(expert, row) + block, true);
    }
  }

  static MOIETY_DEVICE Sums multiply(const GemmParams& /*p*/, Stage stage) {
    using Decoder = PairDecoder<kSpec.input, kSpec.codes>;
    const u32 row = lane_index() / 4;
    const u32 quarter = lane_index() % 4;
    const auto words_at = [](u32 offset) {
      return *reinterpret_cast<const ptx::Fragment*>(
          __builtin_assume_aligned(shared_memory + offset, kVectorBytes));
    };
    Sums blocks[kBlocks] = {};
#pragma unroll
    for (u32 turn = 0; turn < kRowVectors / 4; ++turn) {
      const u32 block = turn % kBlocks;
      const u32 vector = block * 8 + turn / kBlocks * 4;
      const u32 own = stage.weights + place(row, vector % 8 + quarter) + block * kCacheLineBytes;
      const ptx::Fragment upper = words_at(own), lower = words_at(own + 8 * kDepth);
      const ptx::Fragment tokens[] = {words_at(stage.token_vector(row, 2 * vector, 2 * quarter)),
                                      words_at(stage.token_vector(row, 2 * vector, 2 * quarter + 1))};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const u32 above = upper.matrices[word], below = lower.matrices[word];
        const ptx::Fragment weights{{Decoder::exact(above, 0), Decoder::exact(below, 0),
                                     Decoder::exact(above, 1), Decoder::exact(below, 1)}};
        ptx::mma<kSpec.input>(blocks[block].values, weights, tokens[word / 2].matrices + word % 2 * 2);
      }
    }
    if constexpr (kHasScales) {
      const auto* scales = reinterpret_cast<const float*>(shared_memory + stage.weights + kScales);
#pragma unroll
      for (u32 i = 0; i < 4 * kBlocks; ++i)
        blocks[i / 4].values[i % 4] *= scales[i / 4 * kRows + Sums::row(i % 4)];
    }
    return blocks[0] + blocks[1];
  }
};

// Two strips of two units each. Half a warp copies a strip.
struct PackedWeights {
  static constexpr u32 kUnitBytes = kSpec.unit().bytes();
  static constexpr u32 kStripBytes = weight_bytes(kSpec) / 2;

  static MOIETY_DEVICE void load(const GemmParams& p, i32 expert, Run columns, i32 first_k, Stage stage) {
    constexpr u32 kLanes = kWarpSize / 2;
    const u32 strip = lane_index() / kLanes;
    const u32 own = lane_index() % kLanes * kVectorBytes;
    const u32 row = kAlternates ? weight_row(p, columns, 0) + strip * packed::kRows
                                : weight_row(p, columns, strip * packed::kRows);
    // Like packed::unit_at in a third of the instructions: these weights are stacked, and no index is
    // negative.
    const char* const from = static_cast<const char*>(p.w.first.data) +
                             static_cast<u32>(expert) * p.w.expert_stride +
                             row / packed::kRows * p.w.first.row_stride +
                             u64{static_cast<u32>(first_k) / packed::kDepth} * kUnitBytes + own;
    const bool absent = strip * packed::kRows % kStripColumns >= columns.length;
    const u32 bytes = absent ? 0 : first_k + packed::kDepth < p.k ? 2 * kUnitBytes : kUnitBytes;
#pragma unroll
    for (u32 byte = 0; byte < kStripBytes; byte += kLanes * kVectorBytes)
      ptx::copy_vector<false>(shared_at(stage.weights + strip * kStripBytes + own + byte), from + byte,
                              own + byte >= bytes);
  }

  static MOIETY_DEVICE Sums multiply(const GemmParams& p, Stage stage) {
    using Row = PackedRow<kSpec.input, kSpec.codes, kSpec.form>;
    Sums chains[2] = {};
#pragma unroll
    for (u32 unit = 0; unit < kDepth / packed::kDepth; ++unit) {
      const auto row_at = [&](u32 half) -> Row {
        const u32 row = kAlternates ? lane_index() / 4 * 2 + half : half * packed::kRows + lane_index() / 4;
        return {stage.weights + row / packed::kRows * kStripBytes + unit * kUnitBytes, row % packed::kRows,
                p.w_scales};
      };
      PackedRows<Row> rows{row_at(0), row_at(1)};
#pragma unroll
      for (int index = 0; index < packed::kDepth / 16; index += 2) {
        const ptx::Fragment tokens = stage.tokens(16 * unit + 2 * index);
        ptx::mma<kSpec.input>(chains[0].values, rows.next(index), tokens.matrices);
        ptx::mma<kSpec.input>(chains[1].values, rows.next(index + 1), tokens.matrices + 2);
      }
    }
    return chains[0] + chains[1];
  }
};

using Weights =
    Either<kSpec.form.is_packed(), PackedWeights, Either<kSpec.form.is_fp8(), Fp8Weights, WideWeights>>;

}  // namespace moiety::small_batch
