// From codes to a tensor core's 16-bit operand, in registers and two values at a time.
#pragma once

#include "kernels/common/formats/scales.h"
#include "kernels/device/either.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/fp4.cuh"
#include "kernels/ptx/math.cuh"
#include "kernels/ptx/mma.cuh"

namespace moiety {

// Turns the codes in a word into pairs of `kType`, exactly. No conversion instruction is involved. A float's
// bits are moved under the type's own, a byte is put in the fraction of a power of two, and a nibble is read
// as a subnormal number where it lies.
template <DType kType, DType kCodes>
struct PairDecoder {
  static constexpr bool kIsFloat = is_fp8(kCodes) || kCodes == DType::e2m1x2;
  static constexpr u32 kBoth = 0x10001;  // times a half, that half twice
  static constexpr u32 kSigns = 0x8000 * kBoth;
  static constexpr int kFractionBits = kType == DType::bf16 ? 7 : 10;
  static constexpr int kBias = kType == DType::bf16 ? 127 : 15;
  static constexpr u32 kOnes = (kBias << kFractionBits) * kBoth;

  // `moved` and `integers` give values that are too small by this power of two. For floats it is the
  // difference of the exponents' biases.
  static constexpr int kDeficit = !kIsFloat ? (is_paired(kCodes) ? Bounds::nibble_deficit(kType) : 0)
                                            : kBias - (kCodes == DType::e4m3   ? 7
                                                       : kCodes == DType::e5m2 ? 15
                                                                               : 1);

  static MOIETY_DEVICE u32 fma(u32 a, u32 b, u32 c = kSigns) { return ptx::fma_pair<kType>(a, b, c); }

  // A pair of 2 to the power `exponent`.
  static MOIETY_DEVICE constexpr u32 power(int exponent) {
    return ((kBias + exponent) << kFractionBits) * kBoth;
  }

  static MOIETY_DEVICE u32 moved(u32 word, int pair) {
    constexpr int kShift = kFractionBits - (kCodes == DType::e4m3 ? 3 : kCodes == DType::e5m2 ? 2 : 1);
    constexpr u32 kMagnitudes = ((is_fp8(kCodes) ? 0x7fU : 7U) << kShift) * kBoth;
    if constexpr (is_fp8(kCodes)) {
      return widened_bytes(word, pair) << kShift & (kSigns | kMagnitudes);
    } else if constexpr (kType == DType::bf16) {
      // Two pairs share the first step, which leaves one in its place and the other a nibble lower.
      constexpr u32 kTwoSigns = 0x8800 * kBoth;
      const u32 two = pair < 2 ? ptx::select_bits(kTwoSigns, word, word << 2)
                               : ptx::select_bits(kTwoSigns, word << 8, word >> 6);
      return (pair % 2 == 0 ? two << 4 : two) & (kSigns | kMagnitudes);
    } else {
      const int left = kShift - packed::Unit::fp4_magnitude_at(pair);
      return (word << (15 - packed::Unit::fp4_sign_at(pair)) & kSigns) |
             ((left < 0 ? word >> -left : word << left) & kMagnitudes);
    }
  }

  // What `integers` takes for a zero point.
  static MOIETY_DEVICE u32 offset_for(float zero_point) {
    const float offset = is_paired(kCodes)
                             ? (-zero_point - kSignedOffset) / (1 << Bounds::nibble_deficit(kType))
                         : kSplitsBytes ? -zero_point - (kSignedOffset - 128)
                                        : -zero_point - (kPower + kSignedOffset);
    return pack(kType, offset, offset);
  }

  // Unsigned, in multiples of the least subnormal number; of 16 times that for the last two pairs.
  static MOIETY_DEVICE u32 nibbles(u32 word, int pair) {
    const int at = packed::Unit::integer_at(pair);
    return ptx::mask_and_flip(word >> at / 8 * 8, 15 * kBoth << at % 8, kSignedOffset * kBoth << at % 8);
  }

  // The codes less their zero point.
  template <bool kHasZeroPoint>
  static MOIETY_DEVICE u32 integers(u32 word, int pair, u32 offset) {
    constexpr u32 kPowers = power(kFractionBits);
    if constexpr (is_paired(kCodes)) {
      return fma(nibbles(word, pair), power(pair < 2 ? kBias : kBias - 4), offset);
    } else if constexpr (kSplitsBytes) {
      // The top bit does not fit in the fraction. It chooses between taking away 128 and 256.
      const u32 bytes = widened_bytes(word, pair);
      const u32 top =
          ptx::mask_and_flip(bytes, 0x80 * kBoth, (kPowers | kSigns) ^ (kIsSigned ? 0 : 0x80 * kBoth));
      const u32 centred = fma(ptx::mask_and_flip(bytes, 0x7f * kBoth, kPowers), kOnes, top);
      return kHasZeroPoint || !kIsSigned ? fma(centred, kOnes, offset) : centred;
    } else {
      const u32 bytes = widened_bytes(word, pair);
      return fma(ptx::mask_and_flip(bytes, 255 * kBoth, kPowers | kSignedOffset * kBoth), kOnes, offset);
    }
  }

  // With no scale and no zero point. Only integers keep their deficit.
  static MOIETY_DEVICE u32 exact(u32 word, int pair) {
    if constexpr (!kIsFloat) return integers<false>(word, pair, offset_for(0));
    if constexpr (kDeficit == 0) return moved(word, pair);
    return fma(moved(word, pair), power(kDeficit));
  }

 private:
  static constexpr bool kIsSigned = kCodes == DType::int8 || kCodes == DType::int4x2;
  static constexpr bool kSplitsBytes = kType == DType::bf16 && !is_paired(kCodes);
  static constexpr int kPower = 1 << kFractionBits;
  static constexpr int kSignedOffset = !kIsSigned ? 0 : is_paired(kCodes) ? 8 : 128;

  // Each of a pair of bytes, with its sign repeated in the byte above.
  static MOIETY_DEVICE u32 widened_bytes(u32 word, int pair) {
    return ptx::permute_bytes(word, pair == 0 ? 0x9180 : 0xb3a2);
  }
};

// The same for FP4 in order, where a pair is one byte.
template <DType kType>
struct Fp4ByteDecoder : PairDecoder<kType, DType::e2m1x2> {
  using Base = PairDecoder<kType, DType::e2m1x2>;

  // The hardware converts only to float16. Made subnormal there, a value is a small integer beside its sign,
  // and those bits are a subnormal bfloat16 as well. So a pair takes one or two instructions, not three.
  static constexpr u32 kToSubnormal = 0x10 * Base::kBoth;  // 2^-20, which bfloat16 then reads as 2^-129
  static constexpr int kDeficit = !ptx::kConvertsFp4 ? Base::kDeficit : kType == DType::bf16 ? 129 : 0;
  static_assert(kDeficit <= Base::kDeficit || 1 << (kDeficit - Base::kDeficit) == Bounds::kFp4Room);

  static MOIETY_DEVICE u32 moved(u32 word, int pair) {
    if constexpr (ptx::kConvertsFp4) {
      const u32 halves = ptx::e2m1_to_fp16(word, pair);
      return kType == DType::fp16 ? halves : ptx::fma_pair<DType::fp16>(halves, kToSubnormal, Base::kSigns);
    } else {
      // Each code at the top of a byte, with its sign repeated in the byte above.
      const u32 codes = ptx::permute_bytes(word << 4, word, 0xc480 + 0x1111 * pair);
      constexpr int kShift = Base::kFractionBits - 1;
      return codes << (kShift - 4) & (Base::kSigns | (7U << kShift) * Base::kBoth);
    }
  }
};

// The four lanes of a row each load a vector of codes that are in order. But an MMA's operand gives a lane
// every fourth pair of all four vectors. So they transpose, first between neighbours and then between halves,
// in 12 permutes and 4 shuffles. Were each to load all four vectors, rows would conflict in shared memory.
//
// In the result, word `v / 2 * 2 + h` has the lane's pairs from half h of vector v. They are in its low half
// if v is even, and else in its high one. Called by a whole warp.
template <DType kCodes>
MOIETY_DEVICE uint4 transpose_pairs(uint4 vector) {
  const bool is_odd = lane_index() % 2 != 0, is_upper = lane_index() / 2 % 2 != 0;
  // Of two words: the pairs for the even lanes, or for the odd ones. Those for the lower lane come first.
  const auto for_lanes = [](bool odd) -> u32 {
    return is_paired(kCodes) ? (odd ? 0x7351 : 0x6240) : (odd ? 0x7632 : 0x5410);
  };
  // Of a kept word and a received one: the pairs for the lower lane, or the upper. The even lane's lead.
  const auto for_half = [&](bool upper) -> u32 { return (is_odd ? 0x1054 : 0x5410) + (upper ? 0x2222 : 0); };
  const auto transposed = [&](u32 first, u32 second) -> uint2 {
    const u32 kept = ptx::permute_bytes(first, second, for_lanes(is_odd));
    const u32 received = __shfl_xor_sync(kAllLanes, ptx::permute_bytes(first, second, for_lanes(!is_odd)), 1);
    const u32 near = ptx::permute_bytes(kept, received, for_half(is_upper));
    const u32 far = __shfl_xor_sync(kAllLanes, ptx::permute_bytes(kept, received, for_half(!is_upper)), 2);
    return {is_upper ? far : near, is_upper ? near : far};
  };
  const uint2 front = transposed(vector.x, vector.y), back = transposed(vector.z, vector.w);
  return {front.x, back.x, front.y, back.y};
}

// A lane's share of one row of a packed unit in shared memory. Each weight is rounded once, as if it had been
// dequantized to `kType`; but it is divided by Bounds::unit_for, which keeps it in that type's range.
// With `kScalesSums` the weights are exact integers instead, and the caller scales each group's sums.
template <DType kType, DType kCodes, WeightForm kForm, bool kScalesSums = false>
class PackedRow {
 public:
  // `unit` is an offset in shared memory, and `divisor` is the expert's Bounds::unit_for.
  MOIETY_DEVICE PackedRow(i64 unit, u32 row, float divisor)
      : unit_(shared_memory + unit), row_(row), unit_exponent_(bits_of(divisor) / (1U << 23) - 127) {}

  // The two pairs of the `index`th 16 columns. The whole warp calls it with each index in turn.
  MOIETY_DEVICE uint2 next(int index) {
    constexpr int kWordPairs = kUnit.word_pairs();
    const int word = 2 * index / kWordPairs;
    if (2 * index % (4 * kWordPairs) == 0) load_codes(word);
    if constexpr (kSharesScales) {
      share_scales(index);
    } else if constexpr (kScaled) {
      if (16 * index % kForm.group == 0) load_group(16 * index / kForm.group, index > 0);
    }
    if constexpr (kForm.in_order) return {value_in_order(2 * index), value_in_order(2 * index + 1)};
    return {value(words_[word % 4], 2 * index % kWordPairs),
            value(words_[word % 4], (2 * index + 1) % kWordPairs)};
  }

  // Instead of `next`: the four pairs of the `index`th 32 columns, which need not be known when compiling.
  MOIETY_DEVICE ptx::Fragment quarter(int index) {
    constexpr int kWordPairs = kUnit.word_pairs(), kWords = 4 / kWordPairs;
    const int row = static_cast<int>(row_), in_row = lane_index() % packed::kRowLanes;
    u32 words[kForm.in_order ? 4 * kWords : kWords];
    const char* const from =
        unit_ + (kForm.in_order ? kUnit.byte_at(row, 32 * index)
                                : packed::Unit::word_at(row * packed::kRowLanes + in_row, kWords * index));
    memcpy(words, __builtin_assume_aligned(from, lesser<int>(sizeof words, kVectorBytes)), sizeof words);
    ptx::Fragment pairs;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if constexpr (kScaled) {
        if (8 * pair % kForm.group == 0) load_group((32U * index + 8 * pair) / kForm.group, pair > 0);
      }
      if constexpr (kForm.in_order) {
        const u32 own_bytes = is_paired(kCodes) ? in_row : 0x10 + 0x22 * in_row;
        pairs.matrices[pair] =
            value(ptx::permute_bytes(words[kWords * pair], words[kWords * pair + kWords - 1], own_bytes), 0);
      } else {
        pairs.matrices[pair] = value(words[pair / kWordPairs], pair % kWordPairs);
      }
    }
    return pairs;
  }

  // Of the group that `next` was last called for.
  MOIETY_DEVICE float scale_of_sums() const { return scale_of_sums_; }

 private:
  using Decoder =
      Either<kForm.in_order && is_paired(kCodes), Fp4ByteDecoder<kType>, PairDecoder<kType, kCodes>>;
  static constexpr packed::Unit kUnit{kCodes, kForm};
  static constexpr bool kScaled = kForm.scales != DType::none;
  static constexpr bool kHasZeroPoints = kForm.zeros == DType::int16;
  static constexpr bool kAddsZeros = kForm.zeros != DType::none && !kHasZeroPoints;
  static constexpr u32 kExponentStep = Decoder::kBoth << Decoder::kFractionBits;
  static constexpr bool kFolds = packed::folds_scales(kType, kUnit) && !kScalesSums;
  static constexpr bool kSharesScales = kForm.scales == DType::e4m3 && kForm.group == 16;
  static constexpr bool kTakesTwoScales = kFolds || kSharesScales;

  static MOIETY_DEVICE constexpr bool has_more_digits(DType type) {
    return type == DType::fp32 || (type == DType::fp16 && kType == DType::bf16);
  }
  // Rounding a scale would move a whole group the same way. So what `kType` cannot hold of it is kept too.
  static constexpr bool kKeepsRest = has_more_digits(kForm.scales) || has_more_digits(kForm.zeros);

  struct Term {
    u32 high = Decoder::kSigns, rest = Decoder::kSigns;

    static MOIETY_DEVICE Term of(float value) {
      const u32 high = pack(kType, value, value);
      const float rest = value - (kType == DType::bf16 ? bf16_to_float(high) : fp16_to_float(high));
      return {high, pack(kType, rest, rest)};
    }
  };

  MOIETY_DEVICE void load_codes(int first_word) {
    const int lane = static_cast<int>(row_) * packed::kRowLanes + lane_index() % packed::kRowLanes;
    uint4 vector;
    if constexpr (kForm.in_order) {
      const int column = (first_word + lane_index() % packed::kRowLanes) * 8 * kUnit.word_pairs();
      vector = transpose_pairs<kCodes>(
          *reinterpret_cast<const uint4*>(unit_ + kUnit.byte_at(static_cast<int>(row_), column)));
    } else {
      vector = *reinterpret_cast<const uint4*>(unit_ + packed::Unit::word_at(lane, first_word));
    }
    words_[0] = vector.x, words_[1] = vector.y, words_[2] = vector.z, words_[3] = vector.w;
  }

  MOIETY_DEVICE float times_power(float value, int exponent) const {
    return value * float_of((127 + exponent - unit_exponent_) << 23);
  }

  // A row's lanes all need its eight scales, and conversions are slow. So each lane converts two for all.
  MOIETY_DEVICE void share_scales(int group) {
    if (group == 0) {
      load_two_scales(kUnit.index_of(static_cast<int>(row_), lane_index() % packed::kRowLanes * 2));
      own_scales_ = scale_.high;
    }
    if (group % 2 == 0) scale_.high = __shfl_sync(kAllLanes, own_scales_, group / 2, packed::kRowLanes);
    second_scale_ = group % 2 != 0;
  }

  // One that `follows` the group before it may find its scale loaded.
  MOIETY_DEVICE void load_group(u32 group, bool follows) {
    const u32 index = kUnit.index_of(static_cast<int>(row_), static_cast<int>(group));
    if constexpr (kScalesSums) {
      scale_of_sums_ =
          times_power(load_scale(kForm.scales, unit_ + kUnit.scales(), index), Decoder::kDeficit);
    } else if constexpr (kTakesTwoScales) {
      if (group % 2 == 0 || !follows) load_two_scales(index - group % 2);
      second_scale_ = group % 2 != 0;
    } else if constexpr (kForm.scales == DType::e8m0 && kType == DType::bf16 && Decoder::kIsFloat) {
      // They have bfloat16's bias. One instruction takes a byte from a word of them, moves it and adds to it.
      constexpr u32 kAtOnce = lesser(kUnit.groups(), 4);
      using Loaded = Either<kAtOnce == 4, u32, Either<kAtOnce == 2, u16, u8>>;
      if (group % kAtOnce == 0 || !follows)
        exponents_ = *reinterpret_cast<const Loaded*>(unit_ + kUnit.scales() + (index - group % kAtOnce));
      const u32 scale =
          ptx::add_byte_products(exponents_, 1U << Decoder::kFractionBits << group % kAtOnce * 8,
                                 (Decoder::kDeficit - unit_exponent_) << Decoder::kFractionBits);
      scale_.high = ptx::repeat_half(scale, false);
    } else {
      scale_ =
          Term::of(times_power(load_scale(kForm.scales, unit_ + kUnit.scales(), index), Decoder::kDeficit));
    }
    if constexpr (kHasZeroPoints)
      offset_ = Decoder::offset_for(load_scale(kForm.zeros, unit_ + kUnit.zeros(), index));
    if constexpr (kAddsZeros)
      zero_ = Term::of(times_power(load_scale(kForm.zeros, unit_ + kUnit.zeros(), index), 0));
  }

  // An FMA can take either half of a register for both, so one instruction prepares the terms of two groups.
  MOIETY_DEVICE void load_two_scales(u32 index) {
    const char* const scales = unit_ + kUnit.scales() + index * bytes_of(kForm.scales);
    if constexpr (kFolds) {
      // The nibbles are 8 too large, in multiples of 2^-133 or 2^-129. Powers of two keep all this exact.
      using Loaded = Either<(kUnit.groups() > 1), u32, u16>;
      const u32 minus_eight = (Decoder::power(3) - unit_exponent_ * kExponentStep) | Decoder::kSigns;
      zero_.high = Decoder::fma(*reinterpret_cast<const Loaded*>(scales), minus_eight);
      scale_.rest = Decoder::fma(zero_.high, Decoder::power(126) | Decoder::kSigns);
      scale_.high = Decoder::fma(scale_.rest, Decoder::power(4));
    } else if constexpr (kType == DType::bf16 && __CUDA_ARCH__ >= 890) {
      const u32 halves = ptx::e4m3_to_fp16(*reinterpret_cast<const u16*>(scales));
      scale_.high = Decoder::fma(pack(kType, fp16_to_float(halves), fp16_to_float(halves >> 16)),
                                 Decoder::kOnes + (Decoder::kDeficit - unit_exponent_) * kExponentStep);
    } else {
      scale_.high = pack(kType, times_power(load_scale(kForm.scales, scales, 0), Decoder::kDeficit),
                         times_power(load_scale(kForm.scales, scales, 1), Decoder::kDeficit));
    }
  }

  MOIETY_DEVICE u32 value(u32 word, int pair) const {
    if constexpr (!kScaled) return Decoder::exact(word, pair);
    const auto own = [&](u32 two) { return ptx::repeat_half(two, second_scale_); };
    if constexpr (kFolds)
      return Decoder::fma(Decoder::nibbles(word, pair), own(pair < 2 ? scale_.high : scale_.rest),
                          own(zero_.high));
    if constexpr (kTakesTwoScales) return Decoder::fma(Decoder::moved(word, pair), own(scale_.high));
    const u32 code = Decoder::kIsFloat ? Decoder::moved(word, pair)
                                       : Decoder::template integers<kHasZeroPoints>(word, pair, offset_);
    if constexpr (kScalesSums) return code;
    if constexpr (!kKeepsRest) return Decoder::fma(code, scale_.high, zero_.high);
    const u32 rest = Decoder::fma(code, scale_.rest, zero_.rest);
    if constexpr (!kAddsZeros) return Decoder::fma(code, scale_.high, rest);
    return Decoder::fma(Decoder::fma(code, scale_.high, zero_.high), Decoder::kOnes, rest);
  }

  // The lane's `pair`th pair of the row; see transpose_pairs.
  MOIETY_DEVICE u32 value_in_order(int pair) const {
    constexpr int kHalfPairs = kUnit.word_pairs() / 2;  // a lane has so many from each half of a vector
    const int vector = pair / (2 * kHalfPairs) % 4, half = pair / kHalfPairs % 2;
    return value(words_[vector / 2 * 2 + half], vector % 2 * kHalfPairs + pair % kHalfPairs);
  }

  const char* unit_;
  u32 row_, unit_exponent_;
  u32 words_[4] = {};
  Term scale_, zero_;  // if folded, the scale's `rest` is that of the last two pairs
  bool second_scale_ = false;
  u32 own_scales_ = 0, exponents_ = 0;
  float scale_of_sums_ = 1;
  u32 offset_ = Decoder::offset_for(0);
};

// 16 rows as the first operand of mma or wgmma. A lane has one row of the upper 8, and one of the lower.
template <class Row>
struct PackedRows {
  Row upper, lower;

  MOIETY_DEVICE ptx::Fragment next(int index) {
    const uint2 above = upper.next(index);
    const uint2 below = lower.next(index);
    return {{above.x, below.x, above.y, below.y}};
  }

  // For a lane's `index`th sum of these rows.
  MOIETY_DEVICE float scale_of_sum(int index) const {
    return (index % 4 < 2 ? upper : lower).scale_of_sums();
  }
};

}  // namespace moiety
