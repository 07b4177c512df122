// What an adapter's three products share. Their operands go from global memory straight into mma.sync's
// registers, in any dtype and with any strides. A sum does not care which k a lane holds, as long as both
// operands agree, so a lane takes adjacent ones.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/device/reduce.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/lora/argument.cuh"
#include "kernels/lora/plan.h"
#include "kernels/ptx/cache.cuh"
#include "kernels/ptx/mma.cuh"

namespace moiety::lora {

constexpr DType kShrunk = kSpec.lora.shrunk;
constexpr bool kHasMma =
    (kShrunk == DType::fp16 && __CUDA_ARCH__ >= 750) || (kShrunk == DType::bf16 && __CUDA_ARCH__ >= 800);
// Of the shrink and the gradient. Single elements of x, or floats, take too many registers for two.
constexpr int kBlocksPerSm = kHasMma && kSpec.x_storage == Storage::row_major ? 2 : 1;
// A row of an operand lies in four lanes. An instruction takes 16 rows of the left one, and 8 of the right.
constexpr int kRowLanes = 4;
constexpr int kHalfRows = kWarpSize / kRowLanes;

// Of the element that lies `distance` elements after `start`.
MOIETY_DEVICE u32 load_bits(DType type, const void* start, i64 distance) {
  return type == DType::fp32 ? static_cast<const u32*>(start)[distance]
                             : static_cast<const u16*>(start)[distance];
}

// Whether the matrix's rows can be read in aligned runs of `run` elements, up to `length`.
MOIETY_DEVICE bool has_runs(DType type, const Matrix& matrix, i32 length, int run) {
  const u64 row_bytes = matrix.row_stride * bytes_of(type);
  const u64 alignment = lesser(run * bytes_of(type), int{kVectorBytes});
  return matrix.column_stride == 1 && length % run == 0 &&
         (reinterpret_cast<u64>(matrix.data) | row_bytes) % alignment == 0;
}

// The whole block asks L2 for the share of a dense factor that its ranks from `first` up to `end` take. If
// its rows are contiguous, those are their own elements.
MOIETY_DEVICE void prefetch_factor(DType type, const Matrix& factor, i32 ranks, i32 width, i32 first,
                                   i32 end) {
  constexpr u32 kPieceBytes = 1 << 17;  // a warp's lanes ask one after another, so few should
  const i64 rank_bytes = i64{width} * bytes_of(type);
  const bool is_dense = factor.index(ranks - 1, width - 1) + 1 == i64{ranks} * width;
  if (!is_dense || (reinterpret_cast<u64>(factor.data) | rank_bytes) % kVectorBytes != 0) return;
#pragma unroll 1
  for (i64 byte = first * rank_bytes + i64{threadIdx.x} * kPieceBytes; byte < end * rank_bytes;
       byte += i64{blockDim.x} * kPieceBytes)
    ptx::prefetch_bytes(static_cast<const char*>(factor.data) + byte,
                        lesser<i64>(end * rank_bytes - byte, kPieceBytes), true);
}

// A lane's four values of a row: rounded to the type of the shrunk rows, or floats if mma.sync has no such.
struct Quad {
  u32 words[kHasMma ? 2 : 4];

  // `bits_at(i)` gives an element, whose type is that of the shrunk rows or float32.
  template <class BitsAt>
  static MOIETY_DEVICE Quad of(DType type, const BitsAt& bits_at) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < (kHasMma ? 2 : 4); ++i) {
      if (!kHasMma && type == DType::fp16) {
        quad.words[i] = bits_of(fp16_to_float(static_cast<u16>(bits_at(i))));
      } else if (!kHasMma) {
        quad.words[i] = type == DType::fp32 ? bits_at(i) : bits_at(i) << 16;
      } else if (type == DType::fp32) {
        quad.words[i] = pack(kShrunk, float_of(bits_at(2 * i)), float_of(bits_at(2 * i + 1)));
      } else {
        quad.words[i] = bits_at(2 * i) | bits_at(2 * i + 1) << 16;
      }
    }
    return quad;
  }
};

// Whether one load takes four ranks of a factor's column, as it does for the usual b.
MOIETY_DEVICE bool has_adjacent_ranks(DType type, const Matrix& factor, i32 ranks) {
  return has_runs(type, {factor.data, factor.column_stride, factor.row_stride}, ranks, 4);
}

// The four from `start` on, with zeros after the first `count`.
MOIETY_DEVICE Quad load_ranks(DType type, bool adjacent, const char* start, i64 stride, i32 count) {
  if (!adjacent)
    return Quad::of(type, [&](int k) { return k < count ? load_bits(type, start, k * stride) : 0; });
  if (type == DType::fp32) {
    const uint4 floats = count > 0 ? *reinterpret_cast<const uint4*>(start) : uint4{};
    return Quad::of(type, [&](int k) { return (&floats.x)[k]; });
  }
  const uint2 pairs = count > 0 ? *reinterpret_cast<const uint2*>(start) : uint2{};
  return Quad::of(type, [&](int k) { return (k < 2 ? pairs.x : pairs.y) >> k % 2 * 16 & 0xffff; });
}

// Adds to `sums` as ptx::mma does. A lane has row lane / 4 of `right`, and of each half of the left operand.
template <DType kType = kShrunk>
MOIETY_DEVICE void multiply(float (&sums)[4], const Quad& upper, const Quad& lower, const Quad& right) {
  if constexpr (kHasMma && kType != DType::none) {
    ptx::mma<kType>(sums, {{upper.words[0], lower.words[0], upper.words[1], lower.words[1]}}, right.words);
  } else {
    const int left_lanes = lane_index() / kRowLanes * kRowLanes;
    const int right_lanes = lane_index() % kRowLanes * 2 * kRowLanes;
#pragma unroll 1
    for (int lane = 0; lane < kRowLanes; ++lane) {
#pragma unroll
      for (int k = 0; k < sizeof(Quad) / sizeof(u32); ++k) {
        const auto value = [&](const Quad& quad, int first) {
          return float_of(__shfl_sync(kAllLanes, quad.words[k], first + lane));
        };
        const float left[] = {value(upper, left_lanes), value(lower, left_lanes)};
        const float columns[] = {value(right, right_lanes), value(right, right_lanes + kRowLanes)};
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += left[i / 2] * columns[i % 2];
      }
    }
  }
}

// kRunLength elements of a row, as they are stored.
class RowRun {
 public:
  // From column `first` on, with zeros from `end` on. A column lies at `place_of(column)`.
  template <class PlaceOf>
  MOIETY_DEVICE void load(DType type, Storage storage, const Matrix& matrix, i32 row, i32 first, i32 end,
                          const PlaceOf& place_of) {
    type_ = type;
    const char* const start = matrix.address(type, row, 0);
    if (storage != Storage::row_major) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        const u32 bits =
            first + i < end ? load_bits(type, start, place_of(first + i) * matrix.column_stride) : 0;
        words_[is_wide() ? i : i / 2] |= is_wide() ? bits : bits << i % 2 * 16;
      }
    } else if (first < end) {
      const char* const from = start + i64{place_of(first)} * bytes_of(type);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (i > 0 && !is_wide()) break;
        const uint4 vector = reinterpret_cast<const uint4*>(from)[i];
        memcpy(words_ + 4 * i, &vector, kVectorBytes);
      }
    }
  }

  MOIETY_DEVICE u32 bits(int i) const { return is_wide() ? words_[i] : words_[i / 2] >> i % 2 * 16 & 0xffff; }
  MOIETY_DEVICE Quad quad(int half) const {
    return Quad::of(type_, [&](int i) { return bits(4 * half + i); });
  }

 private:
  MOIETY_DEVICE bool is_wide() const { return type_ == DType::fp32; }

  DType type_ = DType::none;
  u32 words_[kRunLength] = {};
};

// A warp's walk through the adapters of up to 32 * kWords rows. A product is taken for all the rows, and kept
// only by the adapter's own. So a NaN in one adapter reaches no row of another.
template <int kWords>
class AdapterWalk {
 public:
  // `row_at(index)` is -1 where there is no row. With a branch among the loads, each would wait for the last.
  template <class RowAt>
  MOIETY_DEVICE AdapterWalk(const LoraParams& lora, int lane, const RowAt& row_at) {
    if constexpr (kSpec.lora.by_row) {
      i32 tokens[kWords];
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const i32 row = row_at(word * kWarpSize + lane);
        tokens[word] = row >= 0 && lora.token_of_row != nullptr ? lora.token_of_row[row] : row;
      }
      const auto look_up = [&](DType type) {
        const LoraParams by_token{.adapter_count = lora.adapter_count,
                                  .adapters = {lora.adapters.data, lora.adapters.stride, type}};
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          const u32 number = by_token.adapter_of(kSpec.lora, greater(tokens[word], 0)) + 1;
          numbers_[word] = number & (tokens[word] >= 0 ? ~0U : 0);
        }
      };
      lora.adapters.type == DType::int64 ? look_up(DType::int64) : look_up(DType::int32);
    }
  }

  // False once there are no more.
  MOIETY_DEVICE bool next() {
    if constexpr (!kSpec.lora.by_row) return --number_ == kPastAll - 1;
    u32 most = 0;
#pragma unroll
    for (const u32 number : numbers_) most = number < number_ ? greater(most, number) : most;
    number_ = max_of_lanes(most);
    return number_ > 0;
  }

  MOIETY_DEVICE i32 adapter() const { return kSpec.lora.by_row ? static_cast<i32>(number_) - 1 : 0; }

  // Which rows have it, from the `half`th 8 on: bit i stands for row i of those.
  MOIETY_DEVICE u32 rows_from(int half) const {
    if constexpr (!kSpec.lora.by_row) return ~0U;
    return __ballot_sync(kAllLanes, numbers_[half / kRowLanes] == number_) >> half % kRowLanes * kHalfRows;
  }

 private:
  // Adapters are numbered from 1 here, and taken from the last to the first.
  static constexpr u32 kPastAll = ~0U;
  u32 numbers_[kWords] = {};
  u32 number_ = kPastAll;
};

MOIETY_DEVICE bool has_bit(u32 bits, int index) { return (bits >> index & 1) != 0; }

}  // namespace moiety::lora
