// From 4-bit codes to a tensor core's e4m3 operand, in registers and four values at a time (SM89).
//
// FP8 has too little range for the weights as they are. So a row's are decoded as multiples of a factor,
// which the caller applies to their sums. A decoder follows one row from unit to unit, and has
//
//   take      reads the row's scales in the next unit, and says whether they may need another factor
//   refit     then chooses it, and returns the old factor over the new one
//   decode    the `index`th word of a lane's codes: 32 columns, zipped as packed::zipped_column says
//   factor
#pragma once

#include "kernels/common/formats/fp8_tables.h"
#include "kernels/common/formats/scales.h"
#include "kernels/device/either.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"

namespace moiety::fp8 {

constexpr u32 kEachByte = 0x01010101;
constexpr u32 kByteSigns = 0x80 * kEachByte;
constexpr int kWordColumns = 32;

// Symmetric integers, exactly: the e4m3 codes up to 16 are those multiples of 2^-9. The factor is each unit's
// scale in turn. One that would make the sums so far overflow counts as 0, and leaves the factor as it is.
template <DType kScales>
class Integers {
 public:
  MOIETY_DEVICE bool take(const char* scales) {
    if constexpr (kScales != DType::none) next_ = load_scale(kScales, scales, 0);
    return kScales != DType::none;
  }

  MOIETY_DEVICE float refit() {
    const bool vanishes = fabsf(next_) < least_;
    const float ratio = vanishes ? 1 : scale_ * ptx::reciprocal(next_);
    least_ = fmaxf(least_, fabsf(next_) * 0x1p-100F);
    scale_ = vanishes ? scale_ : next_;
    nibbles_ = vanishes ? 0 : 15 * kEachByte;
    return ratio;
  }

  MOIETY_DEVICE uint2 decode(u32 word, int /*index*/, u32 /*tables*/) const {
    const auto four = [&](u32 low_nibbles, u32 high_nibbles) {
      const u32 raised = ptx::mask_and_flip(low_nibbles, nibbles_, 8 * kEachByte);
      return ptx::mask_and_flip(high_nibbles, kByteSigns, ptx::byte_distances(raised, 8 * kEachByte));
    };
    return {four(word, word << 4), four(word >> 4, word)};
  }

  MOIETY_DEVICE float factor() const { return 512 * scale_; }

 private:
  float scale_ = 1, next_ = 1, least_ = kSmallestNormal;
  u32 nibbles_ = 15 * kEachByte;
};

// FP4 magnitudes pick bytes from an entry of a table, which holds all eight times the group's scale. There is
// an entry for the word's first 16 columns, and one for the others.
MOIETY_DEVICE uint2 look_up(u32 word, uint2 first, uint2 second) {
  const u32 magnitudes = word & 0x77777777;
  const auto four = [&](uint2 entry, u32 nibbles_at, u32 signs_at) {
    const u32 values = ptx::permute_bytes(entry.x, entry.y, ptx::permute_bytes(magnitudes, nibbles_at));
    return ptx::mask_and_flip(ptx::permute_bytes(word << 4, word, signs_at), kByteSigns, values);
  };
  return {four(first, 0x20, 0x7351), four(second, 0x31, 0x6240)};
}

MOIETY_DEVICE uint2 entry_at(u32 offset) { return *reinterpret_cast<const uint2*>(shared_memory + offset); }

// Exact, down to scales of 2^-12 of the row's largest so far. The table goes by how far a scale's exponent is
// below a top one, which has some room above that largest, so that it seldom has to rise.
class Mxfp4 {
 public:
  static MOIETY_DEVICE float scale_of_entry(u32 entry) {
    return entry < 32 ? static_cast<float>(1 << kTopPower) / static_cast<float>(1U << entry) : 0;
  }

  // An exponent above the top wraps round to a depth of 16 or more, as the top is never under 15.
  MOIETY_DEVICE bool take(const char* scales) {
    depths_ = top_ * kEachByte - *reinterpret_cast<const u32*>(scales);
    return (depths_ & 0xf0 * kEachByte) != 0;
  }

  MOIETY_DEVICE float refit() {
    const u32 four = top_ * kEachByte - depths_, old_top = top_;
    const u32 most = greater(greater(four, four << 8), greater(four << 16, four << 24)) >> 24;
    if (most > top_) top_ = lesser(most + kRoom, 255U);
    depths_ = top_ * kEachByte - four;
    return float_of((127 - lesser(top_ - old_top, 127U)) << 23);
  }

  MOIETY_DEVICE uint2 decode(u32 word, int index, u32 tables) const {
    const uint2 entry =
        entry_at(ptx::add_byte_products(depths_, packed::kFp8EntryBytes << 8 * index, tables));
    return look_up(word, entry, entry);
  }

  MOIETY_DEVICE float factor() const { return float_of((top_ - kTopPower) << 23); }

 private:
  static constexpr u32 kTopPower = 6;  // the largest that keeps FP4 in range
  static constexpr u32 kRoom = 2;

  u32 top_ = 15, depths_ = 0;
};

// Rounded, but for the magnitudes 1.5, 3 and 6. The tables go by the scale's code. A row has the first until
// one of its scales reaches 2.
class Nvfp4 {
 public:
  static MOIETY_DEVICE float scale_of_entry(u32 entry) {
    return moiety::decode(DType::e4m3, entry % 256) / (entry < 256 ? kSmallFactor : kFactor);
  }

  MOIETY_DEVICE bool take(const char* scales) {
    scales_ = *reinterpret_cast<const uint2*>(scales);
    return outgrows_table();
  }

  MOIETY_DEVICE float refit() {
    if (!outgrows_table()) return 1;
    table_ = packed::kFp8TableBytes;
    return kSmallFactor / kFactor;
  }

  MOIETY_DEVICE uint2 decode(u32 word, int index, u32 tables) const {
    const auto entry = [&](int group) {
      return entry_at(ptx::add_byte_products(group < 4 ? scales_.x : scales_.y,
                                             packed::kFp8EntryBytes << group % 4 * 8, tables + table_));
    };
    return look_up(word, entry(2 * index), entry(2 * index + 1));
  }

  MOIETY_DEVICE float factor() const { return table_ == 0 ? kSmallFactor : kFactor; }

 private:
  static constexpr float kFactor = 6, kSmallFactor = kFactor / 128;

  MOIETY_DEVICE bool outgrows_table() const {
    return table_ == 0 && ((scales_.x | scales_.y) & 0x40 * kEachByte) != 0;
  }

  uint2 scales_ = {};
  u32 table_ = 0;
};

template <DType kCodes, WeightForm kForm,
          packed::Fp8Decoding kDecoding = packed::fp8_decoding({kCodes, kForm})>
using Decoder = Either<kDecoding == packed::Fp8Decoding::mxfp4, Mxfp4,
                       Either<kDecoding == packed::Fp8Decoding::nvfp4, Nvfp4, Integers<kForm.scales>>>;

// Called by a whole block, before a barrier. `tables` is an offset in shared memory.
template <DType kCodes, WeightForm kForm>
MOIETY_DEVICE void fill_tables(u32 tables) {
  constexpr u32 kEntries =
      packed::fp8_tables({kCodes, kForm}) * packed::kFp8TableBytes / packed::kFp8EntryBytes;
  if constexpr (kEntries > 0) {
    for (u32 entry = threadIdx.x; entry < kEntries; entry += blockDim.x) {
      const float scale = Decoder<kCodes, kForm>::scale_of_entry(entry);
      const auto two = [&](u32 code) -> u32 {
        return ptx::pack_e4m3(decode(kCodes, code) * scale, decode(kCodes, code + 1) * scale);
      };
      reinterpret_cast<uint2*>(shared_memory + tables)[entry] = {two(0) | two(2) << 16, two(4) | two(6)
                                                                                                     << 16};
    }
  }
}

// A lane's share of 16 rows, as the first operand of an MMA of depth 32. It has one row of the upper 8, and
// one of the lower. `kTables` is the offset of the tables in shared memory.
template <DType kCodes, WeightForm kForm, u32 kTables>
class PackedRows {
 public:
  // `unit` is the offset of the upper rows' next one. The lower rows' follows it.
  MOIETY_DEVICE bool take(int unit) {
    const int own_scales = kUnit.index_of(lane_index() / packed::kRowLanes, 0) * bytes_of(kForm.scales);
    bool refits = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* const start = shared_memory + unit + half * kUnit.bytes();
      refits |= decoders_[half].take(start + kUnit.scales() + own_scales);
      words_[half] = *reinterpret_cast<const uint4*>(start + packed::Unit::word_at(lane_index(), 0));
    }
    return refits;
  }

  MOIETY_DEVICE float2 refit() { return {decoders_[0].refit(), decoders_[1].refit()}; }
  MOIETY_DEVICE float2 factors() const { return {decoders_[0].factor(), decoders_[1].factor()}; }

  MOIETY_DEVICE ptx::Fragment operator[](int index) const {
    const auto of_half = [&](int half) {
      const uint4 all = words_[half];
      const u32 word = index < 2 ? (index == 0 ? all.x : all.y) : (index == 2 ? all.z : all.w);
      return decoders_[half].decode(word, index, kTables);
    };
    const uint2 above = of_half(0), below = of_half(1);
    return {{above.x, below.x, above.y, below.y}};
  }

 private:
  static constexpr packed::Unit kUnit{kCodes, kForm};

  Decoder<kCodes, kForm> decoders_[2];
  uint4 words_[2] = {};
};

}  // namespace moiety::fp8
