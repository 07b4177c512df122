// The weights in one stage of a warp's ring, for each way that they can lie in memory. Every kind has
//
//   locate    finds a piece's Source within any expert's weights, which is the same for all lanes
//   move      takes that to one expert's
//   load      starts the copies, with no branch among them: that would make each wait for the one before
//   multiply  adds their products with the stage's tokens to the sums; PackedRow explains the divisor
#pragma once

#include "kernels/common/tiles/banks.h"
#include "kernels/device/decode.cuh"
#include "kernels/moe/small_batch/work.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace moiety::small_batch {

// A lane's part of [weight row][token]; see ptx::mma.
struct alignas(kVectorBytes) Sums {
  float values[4];

  static MOIETY_DEVICE u32 row(int i) { return own_lane() / 4 + i / 2 * 8; }
  static MOIETY_DEVICE int token(int i) { return own_lane() % 4 * 2 + i % 2; }

  MOIETY_DEVICE Sums operator+(const Sums& other) const {
    const float* b = other.values;
    return {{values[0] + b[0], values[1] + b[1], values[2] + b[2], values[3] + b[3]}};
  }
};

constexpr bool kAlternates = kGated && kRouted.layout == GateLayout::interleaved;

// The weight row that goes to row `row` of a stage. Within a strip, both the gates and the ups are evenly
// spaced.
MOIETY_DEVICE i32 weight_row(const GemmParams& p, Piece piece, u32 row) {
  const GateRows first = weight_rows_of(kRouted, piece.first_column, p.columns);
  return (row < kStripColumns ? first.gate : first.up) +
         static_cast<i32>(row % kStripColumns) * (kAlternates ? 2 : 1);
}

// From the weights of a stage's first row to those of its lower half.
MOIETY_DEVICE i32 rows_to_lower_half(const GemmParams& p, Piece piece) {
  return weight_row(p, piece, kRows / 2) - weight_row(p, piece, 0);
}

// Separate weights share their strides. So this is an offset in bytes, until it is moved to one expert's. It
// is in halves because padding around a 64-bit value would take a register and a shuffle.
class Position {
 public:
  Position() = default;
  explicit MOIETY_DEVICE Position(u64 value) : low_(static_cast<u32>(value)), high_(value >> 32) {}

  MOIETY_DEVICE void move_to(const Matrix& weights) {
    *this = Position(value() + reinterpret_cast<u64>(weights.data));
  }

  template <class T>
  MOIETY_DEVICE const T* as() const {
    return reinterpret_cast<const T*>(value());
  }

 private:
  MOIETY_DEVICE u64 value() const { return u64{high_} << 32 | low_; }

  u32 low_, high_;
};

// Where a stage lies in shared memory, as offsets. It starts on a multiple of 128 bytes.
struct Stage {
  u32 weights, token_rows;
  u32 last_token;

  // `vector` has a part that varies by lane, below 8. Kept out of the swizzle, the rest becomes an immediate.
  MOIETY_DEVICE u32 token_vector(u32 token, u32 vector, u32 lane_part) const {
    return token_rows + swizzled<kRowBytes>(lesser(token, last_token), vector % 8 + lane_part) +
           vector / 8 * kCacheLineBytes;
  }

  // Two operands of mma, from vector `vector` on.
  MOIETY_DEVICE ptx::Fragment tokens(u32 vector) const {
    return ptx::load_fragment<false>(shared_at(token_vector(own_lane() % 8, vector, own_lane() / 8)));
  }
};

template <const GemmSpec& kSpec, int kPieceDepth>
struct WideWeights {
  static constexpr u32 kPitch = kPieceDepth * kElementBytes;
  static constexpr u32 kRowVectors = kPitch / kVectorBytes;

  struct Source {
    Position first;
  };

  static MOIETY_DEVICE Source locate(const GemmParams& p, Piece piece) {
    return {Position((weight_row(p, piece, 0) * p.w.first.row_stride + piece.first_k) * kElementBytes)};
  }

  static MOIETY_DEVICE void move(const GemmParams& p, i32 expert, Source& source) {
    source.first.move_to(p.w.matrix(kSpec.input, expert));
  }

  static MOIETY_DEVICE void load(const GemmParams& p, Piece piece, Source source, Stage stage) {
    constexpr u32 kRowsPerCopy = kWarpSize / kRowVectors;
    const i64 stride = p.w.first.row_stride * (kAlternates ? 2 : 1);
    const u32 lane = own_lane(), own_row = lane / kRowVectors, vector = lane % kRowVectors;
    const i32 own_k = static_cast<i32>(vector) * (kVectorBytes / kElementBytes);
    const ptx::StreamedCopies copies(shared_at(stage.weights + swizzled<kPitch>(own_row, vector)));
    const u16* const first = source.first.template as<u16>() + own_row * stride + own_k;
    const u16* from = first;
#pragma unroll
    for (u32 row = 0; row < kRows; row += kRowsPerCopy, from += kRowsPerCopy * stride) {
      if (row == kStripColumns) from = first + rows_to_lower_half(p, piece) * p.w.first.row_stride;
      copies.copy(row % 8 * kVectorBytes, row * kPitch, from,
                  piece.first_k + own_k >= p.k || row % kStripColumns + own_row >= piece.columns);
    }
  }

  static MOIETY_DEVICE void multiply(Sums& sums, Stage stage, float /*divisor*/) {
    const u32 lane = own_lane();
    Sums chains[2] = {};  // neither waits for the other's instructions
#pragma unroll
    for (u32 vector = 0; vector < kRowVectors; vector += 4) {
      const ptx::Fragment tokens = stage.tokens(vector);
#pragma unroll
      for (u32 half = 0; half < 4; half += 2) {
        const u32 place =
            swizzled<kPitch>(lane % 16, vector % 8 + half + lane / 16) + vector / 8 * kCacheLineBytes;
        ptx::mma<kSpec.input>((kVariant.in_order ? sums : chains[half / 2]).values,
                              ptx::load_fragment<false>(shared_at(stage.weights + place)),
                              tokens.matrices + half);
      }
    }
    if (!kVariant.in_order) sums = sums + (chains[0] + chains[1]);
  }
};

// FP8 as it lies in a file, followed by [block][row] scales. x stays in 16 bits: with so few tokens, decoding
// the weights costs less than a launch to quantize it. A lane takes 16 adjacent columns of both operands at a
// time, which only reorders the sum.
template <const GemmSpec& kSpec>
struct Fp8Weights {
  static constexpr bool kHasScales = kSpec.form.arrangement == Arrangement::fp8_blocks;
  static constexpr u32 kRowVectors = kDepth / kVectorBytes;
  static constexpr u32 kScales = kRows * kDepth;
  static constexpr u32 kBlocks = kDepth / kFp8Block;
  static constexpr u32 kNans = 0x7fff7fff;  // a pair of either 16-bit type

  // Four lanes read half a line of each row, so odd rows swap their halves.
  static MOIETY_DEVICE u32 place(u32 row, u32 vector) {
    return row * kDepth + (vector ^ row % 2 * 4) * kVectorBytes;
  }

  // A stage's rows lie under at most two rows of scales.
  struct Source {
    Position first;
    u32 first_scales, last_scales;  // where those rows start
    u32 under_first;
  };

  static MOIETY_DEVICE Source locate(const GemmParams& p, Piece piece) {
    const i32 row = weight_row(p, piece, 0);
    Source source{Position(row * p.w.first.row_stride + piece.first_k)};
    if constexpr (kHasScales) {
      const Grid& grid = p.w_scales.scales;
      source.first_scales = grid.start_of(0, lesser(row, p.n - 1));
      source.last_scales = grid.start_of(0, lesser(weight_row(p, piece, kRows - 1), p.n - 1));
      source.under_first = kGated ? kStripColumns : grid.block_rows - row % grid.block_rows;
    }
    return source;
  }

  static MOIETY_DEVICE void move(const GemmParams& p, i32 expert, Source& source) {
    source.first.move_to(p.w.matrix(kSpec.codes, expert));
    const u32 scales = kHasScales ? p.w_scales.scales.start_of(expert, 0) : 0;
    source.first_scales += scales, source.last_scales += scales;
  }

  static MOIETY_DEVICE void load(const GemmParams& p, Piece piece, Source source, Stage stage) {
    const i64 stride = p.w.first.row_stride * (kAlternates ? 2 : 1);
    const u32 half = own_lane() / kRowVectors;
    const u32 vector = own_lane() % kRowVectors;
    const u8* const first = source.first.template as<u8>() + half * stride + u64{vector} * kVectorBytes;
    const bool past_k = piece.first_k + static_cast<i32>(vector) * kVectorBytes >= p.k;
    const ptx::StreamedCopies copies(shared_at(stage.weights + place(half, vector)));
    const u8* from = first;
#pragma unroll
    for (u32 row = 0; row < kRows; row += 2, from += 2 * stride) {
      if (row == kStripColumns) from = first + rows_to_lower_half(p, piece) * p.w.first.row_stride;
      copies.copy(0, row * kDepth, from, past_k || row % kStripColumns + half >= piece.columns);
    }
    if constexpr (kHasScales) {
      const Grid& grid = p.w_scales.scales;
      const u32 lane = own_lane();
      const u32 block =
          lesser<u32>(static_cast<u32>(piece.first_k) / kFp8Block + lane / kRows, grid.columns - 1);
      const u32 start = lane % kRows < source.under_first ? source.first_scales : source.last_scales;
      const u32 to = shared_at(stage.weights + kScales + lane * sizeof(float));
      if constexpr (kSpec.form.narrow_scales == DType::none) {
        ptx::copy_word(to, static_cast<const float*>(grid.data) + (start + block), true);
      } else {  // cp.async moves no less than a word
        ptx::store_word(to, load_scale(kSpec.form.narrow_scales, grid.data, start + block));
      }
    }
  }

  static MOIETY_DEVICE void multiply(Sums& sums, Stage stage, float /*divisor*/) {
    using Decoder = PairDecoder<kSpec.input, kSpec.codes>;
    const u32 row = own_lane() / 4;
    const u32 quarter = own_lane() % 4;
    const auto words_at = [](u32 offset) {
      return *reinterpret_cast<const ptx::Fragment*>(
          __builtin_assume_aligned(shared_memory + offset, kVectorBytes));
    };
    Sums blocks[kBlocks] = {};
    NonFiniteCodes in_upper, in_lower;  // which the decoder reads as numbers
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
        ptx::Fragment weights{{Decoder::exact(above, 0), Decoder::exact(below, 0), Decoder::exact(above, 1),
                               Decoder::exact(below, 1)}};
        in_upper.add(kSpec.codes, above);
        in_lower.add(kSpec.codes, below);
        if (turn == kRowVectors / 4 - 1 && word == 3) {  // the last product takes NaN to all of a row's sums
          if (in_upper.any()) weights.matrices[0] = kNans;
          if (in_lower.any()) weights.matrices[1] = kNans;
        }
        ptx::mma<kSpec.input>(blocks[block].values, weights, tokens[word / 2].matrices + word % 2 * 2);
      }
    }
    if constexpr (kHasScales) {
      const auto* scales = reinterpret_cast<const float*>(shared_memory + stage.weights + kScales);
#pragma unroll
      for (u32 i = 0; i < 4 * kBlocks; ++i)
        blocks[i / 4].values[i % 4] *= scales[i / 4 * kRows + Sums::row(i % 4)];
    }
    sums = sums + (blocks[0] + blocks[1]);
  }
};

// Scaling the sums takes no more instructions here than folded scales would, and needs no unit.
MOIETY_DEVICE constexpr bool forgoes_folding(const GemmSpec& spec) {
  return packed::folds_scales(spec.input, spec.unit()) && !kVariant.in_order;
}

// Two strips of two units each. Half a warp copies a strip.
template <const GemmSpec& kSpec>
struct PackedWeights {
  static constexpr u32 kUnitBytes = kSpec.unit().bytes();
  static constexpr u32 kStripBytes = 2 * kUnitBytes;

  struct Source {
    Position first;
  };

  static MOIETY_DEVICE Source locate(const GemmParams& p, Piece piece) {
    return {
        Position(p.w.first.index(weight_row(p, piece, 0) / packed::kRows, piece.first_k / packed::kDepth))};
  }

  static MOIETY_DEVICE void move(const GemmParams& p, i32 expert, Source& source) {
    source.first.move_to(p.w.stacked(kSpec.codes, expert));
  }

  static MOIETY_DEVICE void load(const GemmParams& p, Piece piece, Source source, Stage stage) {
    constexpr u32 kLanes = kWarpSize / 2;
    const u32 strip = own_lane() / kLanes;
    const u32 own = own_lane() % kLanes * kVectorBytes;
    const i32 strips_apart = kAlternates ? 1 : rows_to_lower_half(p, piece) / packed::kRows;
    const char* const from = source.first.template as<char>() +
                             static_cast<i32>(strip) * strips_apart * p.w.first.row_stride + own;
    const bool present = kGated || strip * packed::kRows < piece.columns;
    const bool has_second_unit = present && piece.first_k + packed::kDepth < p.k;
    const ptx::StreamedCopies copies(shared_at(stage.weights + strip * kStripBytes + own));
#pragma unroll
    for (u32 byte = 0; byte < kStripBytes; byte += kLanes * kVectorBytes) {
      const auto before = [&](u32 end) { return byte + kLanes * kVectorBytes <= end || own + byte < end; };
      if (before(kStripBytes))
        copies.copy(0, byte, from + byte, !(before(kUnitBytes) ? present : has_second_unit));
    }
  }

  static MOIETY_DEVICE void multiply(Sums& sums, Stage stage, float divisor) {
    using Row = PackedRow<kSpec.input, kSpec.codes, kSpec.form, kScalesSums>;
    constexpr int kSteps = (kScalesSums ? kSpec.form.group : packed::kDepth) / 16;  // under one scale
    constexpr int kChains = kSteps > 2 ? 2 : 1;
#pragma unroll(kUnrolls ? 2 : 1)
    for (u32 unit = 0; unit < kDepth / packed::kDepth; ++unit) {
      const auto row_at = [&](u32 half) -> Row {
        const u32 row = kAlternates ? Sums::row(0) * 2 + half : Sums::row(0);
        const u32 strip = kAlternates ? row / packed::kRows : half;
        return {stage.weights + strip * kStripBytes + unit * kUnitBytes, row % packed::kRows, divisor};
      };
      PackedRows<Row> rows{row_at(0), row_at(1)};
      ptx::Fragment tokens = {};
      Sums chains[kChains] = {};
#pragma unroll
      for (int index = 0; index < packed::kDepth / 16; ++index) {
        if (index % 2 == 0) tokens = stage.tokens(16 * unit + 2 * index);
        ptx::mma<kSpec.input>((kVariant.in_order ? sums : chains[index % kChains]).values, rows.next(index),
                              tokens.matrices + index % 2 * 2);
        if (kVariant.in_order || (index + 1) % kSteps != 0) continue;
        const Sums group = kChains > 1 ? chains[0] + chains[kChains - 1] : chains[0];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.values[i] += group.values[i] * rows.scale_of_sum(i);
        chains[0] = chains[kChains - 1] = {};
      }
    }
  }

 private:
  // A lane has 4 sums for its 64 weights in a unit.
  static constexpr bool kScalesSums =
      (packed::can_scale_sums(kSpec.input, kSpec.unit()) && !kVariant.in_order) || forgoes_folding(kSpec);
  // The second unit's loads overlap the first one's products. Other codes leave too few registers for that.
  static constexpr bool kUnrolls = kSpec.codes == DType::e2m1x2 && !kVariant.has_shared && !kVariant.in_order;
};

template <const GemmSpec& kSpec, int kWideDepth>
using Weights = Either<kSpec.form.is_packed(), PackedWeights<kSpec>,
                       Either<kSpec.form.is_fp8(), Fp8Weights<kSpec>, WideWeights<kSpec, kWideDepth>>>;

using RoutedWeights = Weights<kRouted, kDepth>;
using SharedWeights = Weights<kShared, kRings.shared_depth>;  // if the specs are mixed

}  // namespace moiety::small_batch
