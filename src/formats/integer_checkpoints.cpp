// The checkpoints whose codes are integers, each packed in its own way; and compressed-tensors, which has all
// kinds.
#include <bit>
#include <optional>

#include "src/formats/checkpoint.h"
#include "src/formats/fill.h"

namespace moiety::formats {
namespace {

using enum DType;

constexpr i32 kWordBits = 32;

// From `code(expert, row, column)`, an integer in the codes' range.
template <class Code>
void fill_codes(const Quantized& result, const Code& code) {
  const i32 k = result.layout().k;
  const bool paired = is_paired(result.layout().codes);
  fill(result, result.codes(), [&](i32 expert, i32 row, i32 byte) -> u8 {
    if (!paired) return code(expert, row, byte);
    return (code(expert, row, 2 * byte) & 15) | (2 * byte + 1 < k ? code(expert, row, 2 * byte + 1) & 15 : 0)
                                                    << 4;
  });
}

// Integers that are packed along the columns of int32 words, from the low bits up, with half their range
// added.
struct Packed {
  Stack words;
  i32 bits;
  bool awq_order = false;  // the even ones of a word's eight come first
  u32 added = 0;           // to each word, as a whole

  i32 operator()(i32 expert, i32 row, i32 column) const {
    const i32 per_word = kWordBits / bits;
    const i32 place = awq_order ? column % 8 / 2 + column % 2 * 4 : column % per_word;
    const u32 stored =
        (words.read<u32>(expert, row, column / per_word) + added) >> place * bits & ((1U << bits) - 1);
    return static_cast<i32>(stored) - (1 << (bits - 1));
  }
};

i32 byte_at(const Stack& bytes, i64 expert, i64 row, i64 column) {
  return bytes.type == uint8 ? bytes.read<u8>(expert, row, column)
                             : bytes.read<signed char>(expert, row, column);
}

i32 words_for(i32 count, i32 bits) { return blocks_in(count, kWordBits / bits); }

i32 read_bits(i32 bits, i32 usual) {
  if (bits != 0 && bits != 4 && bits != 8) fail(MOIETY_BAD_VALUE, "bits is ", bits, "; expected 4 or 8");
  return bits == 0 ? usual : bits;
}

// A last group may be partial, so the shapes can fit two sizes that checkpoints use. Then it must be given.
i32 group_size(const Checkpoint& given, i32 k, i32 groups) {
  if (given.block_columns != 0) {
    if (blocks_in(k, given.block_columns) == groups) return given.block_columns;
    fail(MOIETY_BAD_VALUE, given.scales.has_shape(), ", with ", groups, " groups; expected ",
         blocks_in(k, given.block_columns), ", for ", k, " columns in groups of ", given.block_columns);
  }
  if (groups == lesser(k, 1)) return kWhole;
  const i32 least = groups == 0 ? 0 : blocks_in(k, groups);
  const i64 power = std::bit_ceil(static_cast<u32>(least));
  const bool even = least > 0 && k % groups == 0;
  const bool partial = least > 0 && power < k && power != k / groups && ceil_div<i64>(k, power) == groups;
  if (even == partial) {
    fail(MOIETY_BAD_VALUE, given.scales.has_shape(), ", with ", groups, " groups for ", k, " columns",
         even ? concat(", which may be of ", least, " or of ", power) : "", "; expected ",
         even ? "group_size" : "groups of one size, or group_size");
  }
  return even ? least : static_cast<i32>(power);
}

// Integer weights, whatever packing they came from.
struct Integers {
  i32 bits, n, k;
  Stack scales;  // [experts, n, groups]
  DType zeros = none;
  bool is_unsigned = false;
  std::optional<Stack> groups;  // [experts, 1, k]
};

i64 group_of(const Stack& groups, i32 expert, i32 column) {
  return load_integer(groups.type, groups.at(expert, 0, column), 0);
}

// The size of the groups, if they are the same runs of columns in every expert.
std::optional<i32> size_of_runs(const Checkpoint& given, const Integers& w) {
  if (!w.groups) return group_size(given, w.k, w.scales.shape[2]);
  const Stack& groups = *w.groups;
  i32 size = 1;
  while (groups.shape[0] > 0 && size < w.k && group_of(groups, 0, size) == 0) ++size;
  bool runs = blocks_in(w.k, size) == w.scales.shape[2];
  for (i32 expert = 0; expert < groups.shape[0]; ++expert) {
    for (i32 column = 0; column < w.k; ++column) {
      const i64 group = group_of(groups, expert, column);
      if (group < 0 || group >= w.scales.shape[2]) {
        fail(MOIETY_BAD_VALUE, given.groups.name, " holds ", group, " for column ", column, " of expert ",
             expert, ", but ", given.scales.has_shape(), "; expected a group from 0 to ",
             w.scales.shape[2] - 1);
      }
      runs = runs && group == column / size;
    }
  }
  return runs ? std::optional(size) : std::nullopt;
}

// With the scales and the groups filled.
Quantized start_integers(const Checkpoint& given, const Integers& w) {
  const std::optional<i32> size = size_of_runs(given, w);
  const DType codes = w.bits == 4 ? (w.is_unsigned ? uint4x2 : int4x2) : (w.is_unsigned ? uint8 : int8);
  const Quantized result({.format = w.bits == 4 ? Format::int4 : Format::int8,
                          .experts = w.scales.shape[0],
                          .n = w.n,
                          .k = w.k,
                          .codes = codes,
                          .scales = w.scales.type,
                          .zeros = w.zeros,
                          .block_columns = size.value_or(kWhole),
                          .group_rows = size ? 0 : kWhole,
                          .groups = size ? 0 : w.scales.shape[2]},
                         host());
  copy(result, result.scales().scales, w.scales);
  if (w.groups && !size) {
    fill(result, result.scales().groups, [&](i32 expert, i32 /*row*/, i32 column) {
      return static_cast<i32>(group_of(*w.groups, expert, column));
    });
  }
  return result;
}

// `zero_point(expert, row, group)`. Points that are all 0 are not kept.
template <class Code, class ZeroPoint>
Quantized with_zero_points(const Checkpoint& given, Integers w, const Code& code,
                           const ZeroPoint& zero_point) {
  const auto [experts, rows, groups] = w.scales.shape;
  for (i64 i = 0; w.zeros == none && i < i64{experts} * rows * groups; ++i) {
    if (zero_point(static_cast<i32>(i / groups / rows), static_cast<i32>(i / groups % rows),
                   static_cast<i32>(i % groups)) != 0) {
      w.zeros = int16;
    }
  }
  const Quantized result = start_integers(given, w);
  fill_codes(result, code);
  fill(result, result.scales().zeros,
       [&](i32 expert, i32 row, i32 group) { return static_cast<short>(zero_point(expert, row, group)); });
  return result;
}

std::optional<Stack> read_groups(const Companions& read, const Source& groups, i32 k) {
  if (!groups.present()) return std::nullopt;
  groups.require_type({int32, int64});
  return read.vectors(groups, k);
}

// [experts, n, groups]: from that, from a value for each row, or from one for all rows.
Stack read_group_values(const Companions& read, const Source& source, i32 n) {
  if (read.has_matrices(source)) return read.matrices(source, n, -1);
  Stack values = read.row_values(source, n, false);
  if (values.shape[1] == 1) values.strides[1] = 0;
  values.shape[1] = n;
  return values;
}

void require_same_shape(const Source& zeros, const Source& scales) {
  if (zeros.shape != scales.shape)
    fail(MOIETY_BAD_VALUE, zeros.has_shape(), ", but ", scales.has_shape(), "; expected the same");
}

// Integers that take a byte each must fit their bits.
void require_in_range(const Source& source, const Stack& q, i32 bits) {
  if (bits != 4 || q.shape[2] == 0) return;
  const i32 least = q.type == uint8 ? 0 : -8;
  for (i64 line = 0; line < i64{q.shape[0]} * q.shape[1]; ++line) {
    const i64 expert = line / q.shape[1], row = line % q.shape[1];
    for (i32 column = 0; column < q.shape[2]; ++column) {
      if (const i32 value = byte_at(q, expert, row, column); value < least || value > least + 15) {
        fail(MOIETY_BAD_VALUE, source.name, " holds ", value, " at [", expert, ", ", row, ", ", column,
             "]; expected ", least, " to ", least + 15, " with 4 bits");
      }
    }
  }
}

// GPTQ and AWQ pack their zero points along N, with a row for each group.
Quantized with_packed_zeros(const Checkpoint& given, const Companions& read, Integers w, const auto& code,
                            bool awq_order, u32 added) {
  w.scales = read.matrices(given.scales, -1, w.n).transposed();
  const Packed zeros{read.matrices(given.zeros, w.scales.shape[2], words_for(w.n, w.bits)), w.bits, awq_order,
                     added};
  return with_zero_points(given, w, code,
                          [&](i32 expert, i32 row, i32 group) { return zeros(expert, group, row); });
}

// Its last two values are N and K, which all experts must share.
i32 columns_in_shape(const Source& shape, const Source& weights, i32 n) {
  shape.require_type({int32, int64});
  const size_t rank = shape.shape.size();
  if (rank < 1 || rank > 2 || shape.shape.back() < 2 || shape.shape.back() > 3 || shape.shape[0] == 0)
    fail(MOIETY_BAD_VALUE, shape.has_shape(), "; expected [2], or [E, 2]");
  const Stack stack{shape.data, shape.type, {}, {rank == 2 ? shape.strides[0] : 0, 0, shape.strides.back()}};
  const i32 last = shape.shape.back() - 1;
  const i64 k = group_of(stack, 0, last);
  for (i32 expert = 0; expert < (rank == 2 ? shape.shape[0] : 1); ++expert) {
    if (group_of(stack, expert, last - 1) != n || group_of(stack, expert, last) != k || k < 0 ||
        k > kMaxExtent) {
      fail(MOIETY_BAD_VALUE, shape.name, " holds ", group_of(stack, expert, last - 1), " by ",
           group_of(stack, expert, last), ", but ", weights.has_shape(), "; expected ", n,
           " by the same number of columns for every expert");
    }
  }
  return static_cast<i32>(k);
}

Quantized from_packed_integers(const Checkpoint& given) {
  given.scales.require_type({fp32, bf16, fp16});
  const Companions read(given.weights, "N, K*bits/32");
  const auto [experts, n, words] = read.weights().shape;
  const bool packed = given.weights.type == int32;
  const i32 k = packed ? columns_in_shape(given.shape, given.weights, n) : words;
  const i32 bits = read_bits(given.bits, packed && words == words_for(k, 4) ? 4 : 8);
  if (packed && words != words_for(k, bits)) {
    fail(MOIETY_BAD_VALUE, given.weights.has_shape(), ", but ", given.shape.name, " gives ", k,
         " columns; expected ", words_for(k, 4), " words a row for 4 bits, or ", words_for(k, 8), " for 8");
  }
  if (!packed) require_in_range(given.weights, read.weights(), bits);
  Integers w{bits, n, k, read_group_values(read, given.scales, n)};
  w.groups = read_groups(read, given.groups, k);
  if (w.groups && k > 0 && experts > 0 && group_of(*w.groups, 0, 0) == -1) w.groups.reset();  // never set

  Stack zeros{};
  if (given.zeros.present()) {
    given.zeros.require_type({int32, int8});
    if (given.zeros.type == int8) require_same_shape(given.zeros, given.scales);
    zeros = given.zeros.type == int8 ? read_group_values(read, given.zeros, n)
                                     : read.matrices(given.zeros, words_for(n, bits), w.scales.shape[2]);
  }
  const Packed codes{read.weights(), bits}, packed_zeros{zeros.transposed(), bits};
  return with_zero_points(
      given, w,
      [&](i32 e, i32 row, i32 column) {
        return packed ? codes(e, row, column) : byte_at(codes.words, e, row, column);
      },
      [&](i32 e, i32 row, i32 group) -> i32 {
        if (zeros.type == int32) return packed_zeros(e, group, row);
        return zeros.type == none ? 0 : byte_at(zeros, e, row, group);
      });
}

void refuse_if_present(std::initializer_list<const Source*> sources, const Source& weights) {
  for (const Source* source : sources) {
    if (!source->present()) continue;
    fail(MOIETY_BAD_VALUE, source->name, " is given, but ", weights.name, " has dtype ",
         ops::describe(weights.type), " and scales that take none; expected none");
  }
}

}  // namespace

// Version 1 stores each zero point less one. The ones are added to a whole word, so that a carry undoes the
// borrow that a zero point of 0 took from its neighbour.
Quantized from_gptq(const Checkpoint& given, int version) {
  given.weights.require_type({int32});
  given.scales.require_type({fp16, bf16, fp32});
  given.zeros.require_type({int32});
  const Companions read(given.weights, "K*bits/32, N");
  const auto [experts, words, n] = read.weights().shape;
  const i32 zero_words = read.matrices(given.zeros, -1, -1).shape[2];
  const i32 bits =
      read_bits(given.bits, zero_words == words_for(n, 8) && zero_words != words_for(n, 4) ? 8 : 4);
  Integers w{bits, n, unpacked_extent(given.weights, words, kWordBits / bits)};
  w.groups = read_groups(read, given.groups, w.k);
  return with_packed_zeros(given, read, w, Packed{read.weights().transposed(), bits}, false,
                           version == 1 ? ~0U / ((1U << bits) - 1) : 0);
}

Quantized from_awq(const Checkpoint& given) {
  constexpr i32 kBits = 4;
  given.weights.require_type({int32});
  given.scales.require_type({fp16, bf16, fp32});
  given.zeros.require_type({int32});
  const Companions read(given.weights, "K, N/8");
  const auto [experts, k, words] = read.weights().shape;
  const Packed codes{read.weights(), kBits, true};
  return with_packed_zeros(
      given, read, {kBits, unpacked_extent(given.weights, words, kWordBits / kBits), k},
      [&](i32 expert, i32 row, i32 column) { return codes(expert, column, row); }, true, 0);
}

Quantized from_compressed_tensors(const Checkpoint& given) {
  given.weights.require_type({int32, int8, uint8, e4m3, e5m2});
  if (given.weights.type == int32 || given.weights.type == int8) {
    refuse_if_present({&given.global_scale}, given.weights);
    return from_packed_integers(given);
  }
  refuse_if_present({&given.zeros, &given.groups}, given.weights);
  if (given.weights.type == uint8 && given.scales.type == e4m3) return from_nvfp4(given);
  refuse_if_present({&given.global_scale}, given.weights);
  return given.weights.type == uint8 ? from_mxfp4(given) : from_fp8(given);
}

Quantized from_integers(const Checkpoint& given) {
  given.weights.require_type({int8, uint8});
  given.scales.require_type({fp32, bf16, fp16});
  const Companions read(given.weights, "N, K");
  const Stack& q = read.weights();
  Integers w{
      read_bits(given.bits, 8), q.shape[1],     q.shape[2], read_group_values(read, given.scales, q.shape[1]),
      given.zeros.type,         q.type == uint8};
  Stack zeros{};
  if (given.zeros.present()) {
    given.zeros.require_type({fp32, bf16, fp16});
    require_same_shape(given.zeros, given.scales);
    zeros = read_group_values(read, given.zeros, w.n);
  }
  require_in_range(given.weights, q, w.bits);
  const Quantized result = start_integers(given, w);
  fill_codes(result, [&](i32 expert, i32 row, i32 column) { return byte_at(q, expert, row, column); });
  if (given.zeros.present()) copy(result, result.scales().zeros, zeros);
  return result;
}

}  // namespace moiety::formats
