// How quantized weights lie in a device's memory. That decides which kernels can read them.
#pragma once

#include "kernels/common/numbers/narrow.h"
#include "kernels/common/views/operands.h"

namespace moiety {

enum class Arrangement : u8 {
  plain,       // as in a file, with any scales: only the CPU and the simt family read it
  fp8_rows,    // plain FP8, with at most one scale for a row
  fp8_blocks,  // plain FP8, with scales that hold for kFp8Block columns and kFp8StripRows rows at least
  packed,      // see below
};

constexpr i32 kFp8Block = 128;
constexpr i32 kFp8StripRows = 16;

struct WeightForm {
  Arrangement arrangement;
  bool row_factors;     // there are scales of whole rows, or global ones: they multiply the finished sums
  DType scales, zeros;  // that are packed with the codes; `none` if absent
  u8 group;             // the columns under one of those: 16, 32, 64 or 128
  bool square_blocks;   // fp8_blocks: a scale holds for kFp8Block rows as well
  DType narrow_scales;  // fp8_blocks: the scales' dtype, unless it is float32
  // packed: as block-scaled MMA reads them. A unit's codes are [row][column].
  bool in_order;
  bool sorted;  // packed: the columns lie in a ColumnOrder, and x's do not

  MOIETY_INLINE constexpr bool is_packed() const { return arrangement == Arrangement::packed; }
  MOIETY_INLINE constexpr bool is_fp8() const {
    return arrangement == Arrangement::fp8_rows || arrangement == Arrangement::fp8_blocks;
  }
  bool operator==(const WeightForm&) const = default;
};

}  // namespace moiety

// Packed weights are padded with zeros to units of 8 rows by 128 columns. A unit is its codes, its scales and
// its zeros, so one copy brings all that decoding needs. The units of 8 rows follow each other along K, and
// make a strip. As a Matrix, packed weights have a row for each strip and a column for each unit.
//
// The codes are in the order of a tensor core's register operand, where lane 4r + t holds columns 2t and
// 2t + 1 of every 8 in row r. A lane finds its own in 16 bytes at 16 * lane: once for 4-bit codes, and twice
// for 8-bit ones. Scales and zeros are [row][group].
//
// Cards with block-scaled MMA keep its formats "in order" instead. A unit's codes are then [row][column], as
// in a file.
namespace moiety::packed {

constexpr i32 kRows = 8;
constexpr i32 kDepth = 128;
constexpr int kRowLanes = kWarpSize / kRows;
constexpr int kPlaneBytes = kWarpSize * kVectorBytes;
constexpr int kInOrderAlignment = 32;  // TMA asks this much of codes that it spreads over bytes

// Kernels that learn the form at run time leave this one out on cards that never keep it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 1000
constexpr bool kMayBeInOrder = false;
#else
constexpr bool kMayBeInOrder = true;
#endif

struct Unit {
  DType codes;
  WeightForm form;

  MOIETY_INLINE constexpr bool in_order() const { return kMayBeInOrder && form.in_order; }
  MOIETY_INLINE constexpr int bits() const { return is_paired(codes) ? 4 : 8; }
  MOIETY_INLINE constexpr int groups() const { return form.scales != DType::none ? kDepth / form.group : 0; }
  // A lane's word holds this many pairs of columns.
  MOIETY_INLINE constexpr int word_pairs() const { return 16 / bits(); }

  // Byte offsets.
  MOIETY_INLINE constexpr int scales() const { return kRows * kDepth * bits() / 8; }
  MOIETY_INLINE constexpr int zeros() const { return scales() + array_bytes(form.scales); }
  MOIETY_INLINE constexpr int bytes() const { return zeros() + array_bytes(form.zeros); }

  // Among the scales, or the zeros.
  MOIETY_INLINE constexpr int index_of(int row, int group) const { return row * groups() + group; }

  // In order: the offset of the byte that holds a code.
  MOIETY_INLINE constexpr int byte_at(int row, int column) const {
    return (row * kDepth + column) * bits() / 8;
  }

  // Otherwise: the offset of a lane's `word`th word.
  static MOIETY_INLINE constexpr int word_at(int lane, int word) {
    return word / 4 * kPlaneBytes + lane * kVectorBytes + word % 4 * 4;
  }

  // Nibbles of a pair lie half a word apart, so that one mask takes both. Bytes need no such help: one
  // instruction moves them anywhere.
  MOIETY_INLINE constexpr int second_at() const { return is_paired(codes) ? 16 : 8; }

  // Four bits must decode cheaply both to 16 bits and to FP8. For integers, the first two pairs are the low
  // nibbles of a word's bytes: one mask then takes an FP8 register's worth.
  static MOIETY_INLINE constexpr int integer_at(int pair) { return pair % 2 * 8 + pair / 2 * 4; }

  // FP4 magnitudes are nibbles too, so that they can pick bytes from a table. Their signs lie in the other
  // byte of the half word, so that one shift puts two of them as far from their magnitudes as bfloat16 does.
  static MOIETY_INLINE constexpr int fp4_magnitude_at(int pair) { return 4 * pair; }
  static MOIETY_INLINE constexpr int fp4_sign_at(int pair) { return 4 * (pair ^ 2) + 3; }

  // A pair's codes at bit 0 and at `second_at`. Other bits are arbitrary.
  MOIETY_INLINE constexpr u32 pair_in(u32 word, int pair) const {
    if (codes != DType::e2m1x2) return word >> (is_paired(codes) ? integer_at(pair) : 16 * pair);
    return (word >> fp4_magnitude_at(pair) & 0x70007) | (word >> (fp4_sign_at(pair) - 3) & 0x80008);
  }
  // The other way, for a pair with no other bits.
  MOIETY_INLINE constexpr u32 as_pair(u32 both, int pair) const {
    if (codes != DType::e2m1x2) return both << (is_paired(codes) ? integer_at(pair) : 16 * pair);
    return (both & 0x70007) << fp4_magnitude_at(pair) | (both & 0x80008) << (fp4_sign_at(pair) - 3);
  }

  MOIETY_INLINE constexpr u32 code_in(u32 both, int second) const {
    return both >> second * second_at() & ((1U << bits()) - 1);
  }

  MOIETY_INLINE u32 code_at(const char* unit, int row, int column) const {
    if (in_order()) {
      const u32 byte = static_cast<u8>(unit[byte_at(row, column)]);
      return is_paired(codes) ? byte >> column % 2 * 4 & 15 : byte;
    }
    const int pair = column / 8;
    const u32 word =
        *reinterpret_cast<const u32*>(unit + word_at(row * kRowLanes + column % 8 / 2, pair / word_pairs()));
    return code_in(pair_in(word, pair % word_pairs()), column % 2);
  }

 private:
  MOIETY_INLINE constexpr int array_bytes(DType type) const {
    return round_up(groups() * kRows * bytes_of(type), kVectorBytes);
  }
};

// Whether one FMA both centres and scales the codes, on their way to `type`; see PackedRow.
MOIETY_INLINE constexpr bool folds_scales(DType type, Unit unit) {
  return type == DType::bf16 && unit.codes == DType::int4x2 && unit.form.scales == DType::bf16 &&
         unit.form.zeros == DType::none;
}

// Whether a kernel may multiply by the integer codes, and scale each group's sums instead of its weights.
// Float codes need their scale to come into range, and an added zero would need the sums of x.
MOIETY_INLINE constexpr bool can_scale_sums(DType type, Unit unit) {
  return !is_fp8(unit.codes) && unit.codes != DType::e2m1x2 && unit.form.scales != DType::none &&
         (unit.form.zeros == DType::none || unit.form.zeros == DType::int16) && !folds_scales(type, unit);
}

// How 4-bit codes become an FP8 operand, where they can; see kernels/device/decode_fp8.cuh.
enum class Fp8Decoding : u8 { none, integers, mxfp4, nvfp4 };

MOIETY_INLINE constexpr Fp8Decoding fp8_decoding(Unit unit) {
  const WeightForm& form = unit.form;
  if (!form.is_packed() || form.in_order || form.sorted || form.zeros != DType::none)
    return Fp8Decoding::none;
  if (unit.codes == DType::int4x2 && unit.groups() <= 1) return Fp8Decoding::integers;
  if (unit.codes != DType::e2m1x2) return Fp8Decoding::none;
  if (form.scales == DType::e8m0 && form.group == 32) return Fp8Decoding::mxfp4;
  return form.scales == DType::e4m3 && form.group == 16 ? Fp8Decoding::nvfp4 : Fp8Decoding::none;
}

// In such an operand a lane has four adjacent places of every 16, but its codes are those of columns 2t,
// 2t + 8, 2t + 1 and 2t + 9. So x is *zipped* to match: this is the column at one of 16 places.
MOIETY_INLINE constexpr int zipped_column(int place) { return place / 2 + place % 2 * 8; }

// The unit that holds a weight.
MOIETY_INLINE char* unit_at(const Matrix& units, i32 row, i32 column) {
  return units.address(DType::uint8, row / kRows, column / kDepth);
}

// Its byte, if the units are in order.
MOIETY_INLINE char* byte_at(Unit unit, const Matrix& units, i32 row, i32 column) {
  return unit_at(units, row, column) + unit.byte_at(row % kRows, column % kDepth);
}

}  // namespace moiety::packed
