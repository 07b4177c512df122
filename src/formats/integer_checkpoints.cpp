// The checkpoints whose codes are integers, each packed in its own way; and compressed-tensors, which has all
// kinds.
#include <algorithm>
#include <bit>
#include <optional>

#include "src/formats/act_order.h"
#include "src/formats/checkpoint.h"

namespace moiety::formats {
namespace {

using enum DType;

constexpr i32 kWordBits = 32;

// Integers that are packed in int32 words.
StoredArray in_words(const Stack& words, Encoding encoding, i32 bits, i32 columns, u32 added = 0) {
  StoredArray array = words.stored(columns);
  array.encoding = encoding;
  array.bits = static_cast<u8>(bits);
  array.added = added;
  return array;
}

// One element of a tensor of integers.
i64 integer_at(const Checkpoint& given, const Stack& stack, transfer::Task at) {
  i64 bits = 0;
  given.mover.read({reinterpret_cast<std::byte*>(&bits), static_cast<size_t>(moiety::bytes_of(stack.type))},
                   stack.at(at.expert, at.row, at.column));
  const StoredArray element{.encoding = Encoding::elements, .type = stack.type, .bits = 8};
  return element.read({&bits}, 0, 0);
}

std::optional<transfer::Task> find_unexpected(const Checkpoint& given, const Stack& stack,
                                              transfer::Expected expected) {
  return given.mover.find(stack.stored(stack.shape[2]), stack.shape[0], stack.shape[1], expected);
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
  StoredArray codes;
  Stack scales;         // [experts, n, groups]
  StoredArray zeros{};  // with a column for each group; zero points if they are integers
  bool is_unsigned = false;
  std::optional<Stack> groups;  // [experts, 1, k]
};

// The size of the groups, if they are the same runs of columns in every expert.
std::optional<i32> size_of_runs(const Checkpoint& given, const Integers& w) {
  const i32 count = w.scales.shape[2];
  if (!w.groups) return group_size(given, w.k, count);
  const Stack& groups = *w.groups;
  const auto second = given.mover.find(groups.stored(w.k), lesser(groups.shape[0], 1), 1, {0, 0});
  const i32 size = greater(second ? second->column : groups.shape[0] > 0 ? w.k : 1, 1);
  if (!given.act_order && blocks_in(w.k, size) == count && !find_unexpected(given, groups, {0, 0, size}))
    return size;
  if (const auto at = find_unexpected(given, groups, {0, count - 1})) {
    fail(MOIETY_BAD_VALUE, given.groups.name, " holds ", integer_at(given, groups, *at), " for column ",
         at->column, " of expert ", at->expert, ", but ", given.scales.has_shape(),
         "; expected a group from 0 to ", count - 1);
  }
  return std::nullopt;
}

Quantized make_integers(const Checkpoint& given, const Integers& w) {
  const std::optional<i32> size = size_of_runs(given, w);
  const DType codes = w.bits == 4 ? (w.is_unsigned ? uint4x2 : int4x2) : (w.is_unsigned ? uint8 : int8);
  const StoredArray groups = w.groups ? w.groups->stored(w.k, kWhole) : StoredArray{};
  const Layout layout{
      .format = w.bits == 4 ? Format::int4 : Format::int8,
      .experts = w.scales.shape[0],
      .n = w.n,
      .k = w.k,
      .codes = codes,
      .scales = w.scales.type,
      .zeros = w.zeros.type == int32 || w.zeros.type == int8 ? int16 : w.zeros.type,
      .block_columns =
          size ? *size : size_of_groups(given.mover, groups, w.scales.shape[0], w.scales.shape[2]),
      .group_rows = size ? 0 : kWhole,
      .groups = size ? 0 : w.scales.shape[2]};
  StoredArrays from{w.codes, w.scales.stored(0), w.zeros, {}, groups};
  for (const Part part : {kScales, kZeros}) {
    from[part].columns = size ? w.k : layout.groups;
    from[part].block_columns = size.value_or(1);
  }
  return given.mover.make(layout, from);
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
void require_in_range(const Checkpoint& given, const Stack& q, i32 bits) {
  if (bits != 4) return;
  const i32 least = q.type == uint8 ? 0 : -8;
  if (const auto at = find_unexpected(given, q, {least, least + 15})) {
    fail(MOIETY_BAD_VALUE, given.weights.name, " holds ", integer_at(given, q, *at), " at [", at->expert,
         ", ", at->row, ", ", at->column, "]; expected ", least, " to ", least + 15, " with 4 bits");
  }
}

// GPTQ and AWQ pack their zero points along N, with a row for each group.
void read_scales_and_zeros(const Checkpoint& given, const Companions& read, Integers& w, Encoding encoding) {
  w.scales = read.matrices(given.scales, -1, w.n).transposed();
  const i32 groups = w.scales.shape[2];
  w.zeros = in_words(read.matrices(given.zeros, groups, words_for(w.n, w.bits)).transposed(), encoding,
                     w.bits, groups);
}

// Exporters have written symmetric weights in one version of GPTQ under the other's label. Their zero point
// is the middle of the range whichever it is, but other weights would be off by a step.
void apply_gptq_version(const Checkpoint& given, Integers& w, int version) {
  const i32 middle = 1 << (w.bits - 1);
  const auto all_as_in = [&](int other) {
    const i64 stored = other == 1 ? -1 : 0;  // less the middle
    return !given.mover.find(w.zeros, w.scales.shape[0], w.n, {stored, stored});
  };
  const bool empty = std::ranges::count(w.scales.shape, 0) > 0;
  if (given.symmetry == Symmetry::symmetric) {
    if (!all_as_in(version) && !all_as_in(3 - version)) {
      fail(MOIETY_BAD_VALUE, "symmetric is set, but ", given.zeros.name,
           " holds other zero points; expected ", middle - 1, " everywhere, or ", middle, " everywhere");
    }
    w.zeros = {};
    return;
  }
  if (given.symmetry == Symmetry::unknown && !empty && all_as_in(3 - version)) {
    fail(MOIETY_BAD_VALUE, given.zeros.name, " holds ", version == 1 ? middle : middle - 1,
         " everywhere, as symmetric weights of version ", 3 - version, " do, but the version is ", version,
         "; expected symmetric to say whether the zero point is ", middle);
  }
  // Version 1 stores each zero point less one. The ones are added to a whole word, so that a carry undoes the
  // borrow that a zero point of 0 took from its neighbour.
  if (version == 1) w.zeros.added = ~0U / ((1U << w.bits) - 1);
}

// Its last two values are N and K, which all experts must share.
i32 columns_in_shape(const Checkpoint& given, i32 n) {
  const Source& shape = given.shape;
  shape.require_type({int32, int64});
  const size_t rank = shape.shape.size();
  if (rank < 1 || rank > 2 || shape.shape.back() < 2 || shape.shape.back() > 3 || shape.shape[0] == 0)
    fail(MOIETY_BAD_VALUE, shape.has_shape(), "; expected [2], or [E, 2]");
  const Stack stack{shape.data,
                    shape.listed,
                    shape.type,
                    {rank == 2 ? shape.shape[0] : 1, 1, shape.shape.back()},
                    {rank == 2 ? shape.strides[0] : 0, 0, shape.strides.back()}};
  const i32 last = stack.shape[2] - 1;
  const i64 k = integer_at(given, stack, {0, 0, last});
  std::optional<transfer::Task> wrong;
  if (k < 0 || k > kMaxExtent) {
    wrong.emplace();
  } else {
    // As rows, so that `find` sees one extent at a time.
    for (const auto& [row, extent] : {std::pair<i32, i64>(last - 1, n), {last, k}}) {
      if (!wrong)
        wrong = given.mover.find(stack.transposed().stored(1), stack.shape[0], 1, {extent, extent}, row);
    }
  }
  if (wrong) {
    fail(MOIETY_BAD_VALUE, shape.name, " holds ", integer_at(given, stack, {wrong->expert, 0, last - 1}),
         " by ", integer_at(given, stack, {wrong->expert, 0, last}), ", but ", given.weights.has_shape(),
         "; expected ", n, " by the same number of columns for every expert");
  }
  return static_cast<i32>(k);
}

Quantized from_packed_integers(const Checkpoint& given) {
  given.scales.require_type({fp32, bf16, fp16});
  const Companions read(given.weights, "N, K*bits/32");
  const auto [experts, n, words] = read.weights().shape;
  const bool packed = given.weights.type == int32;
  const i32 k = packed ? columns_in_shape(given, n) : words;
  const i32 bits = read_bits(given.bits, packed && words == words_for(k, 4) ? 4 : 8);
  if (packed && words != words_for(k, bits)) {
    fail(MOIETY_BAD_VALUE, given.weights.has_shape(), ", but ", given.shape.name, " gives ", k,
         " columns; expected ", words_for(k, 4), " words a row for 4 bits, or ", words_for(k, 8), " for 8");
  }
  if (!packed) require_in_range(given, read.weights(), bits);
  Integers w{
      bits, n, k,
      packed ? in_words(read.weights(), Encoding::words_of_columns, bits, k) : read.weights().stored(k),
      read_group_values(read, given.scales, n)};
  w.groups = read_groups(read, given.groups, k);
  if (w.groups && k > 0 && experts > 0 && integer_at(given, *w.groups, {}) == -1)
    w.groups.reset();  // never set
  if (!given.zeros.present()) return make_integers(given, w);

  const i32 groups = w.scales.shape[2];
  given.zeros.require_type({int32, int8});
  if (given.zeros.type == int8) {
    require_same_shape(given.zeros, given.scales);
    w.zeros = read_group_values(read, given.zeros, n).stored(groups);
  } else {
    w.zeros = in_words(read.matrices(given.zeros, words_for(n, bits), groups), Encoding::words_of_rows, bits,
                       groups);
  }
  return make_integers(given, w);
}

void refuse_if_present(std::initializer_list<const Source*> sources, const Source& weights) {
  for (const Source* source : sources) {
    if (!source->present()) continue;
    fail(MOIETY_BAD_VALUE, source->name, " is given, but ", weights.name, " has dtype ",
         ops::describe(weights.type), " and scales that take none; expected none");
  }
}

}  // namespace

Quantized from_gptq(const Checkpoint& given, int version) {
  given.weights.require_type({int32});
  given.scales.require_type({fp16, bf16, fp32});
  given.zeros.require_type({int32});
  const Companions read(given.weights, "K*bits/32, N");
  const auto [experts, words, n] = read.weights().shape;
  const i32 zero_words = read.matrices(given.zeros, -1, -1).shape[2];
  const i32 bits =
      read_bits(given.bits, zero_words == words_for(n, 8) && zero_words != words_for(n, 4) ? 8 : 4);
  const i32 k = unpacked_extent(given.weights, words, kWordBits / bits);
  Integers w{bits, n, k, in_words(read.weights().transposed(), Encoding::words_of_columns, bits, k)};
  w.groups = read_groups(read, given.groups, k);
  read_scales_and_zeros(given, read, w, Encoding::words_of_rows);
  apply_gptq_version(given, w, version);
  return make_integers(given, w);
}

Quantized from_awq(const Checkpoint& given) {
  constexpr i32 kBits = 4;
  given.weights.require_type({int32});
  given.scales.require_type({fp16, bf16, fp32});
  given.zeros.require_type({int32});
  const Companions read(given.weights, "K, N/8");
  const auto [experts, k, words] = read.weights().shape;
  Integers w{kBits, unpacked_extent(given.weights, words, kWordBits / kBits), k,
             in_words(read.weights().transposed(), Encoding::words_of_awq_rows, kBits, k)};
  read_scales_and_zeros(given, read, w, Encoding::words_of_awq_rows);
  return make_integers(given, w);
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
  const auto [experts, n, k] = q.shape;
  Integers w{read_bits(given.bits, 8), n, k, q.stored(k), read_group_values(read, given.scales, n)};
  w.is_unsigned = q.type == uint8;
  if (given.zeros.present()) {
    given.zeros.require_type({fp32, bf16, fp16});
    require_same_shape(given.zeros, given.scales);
    w.zeros = read_group_values(read, given.zeros, n).stored(w.scales.shape[2]);
  }
  require_in_range(given, q, w.bits);
  return make_integers(given, w);
}

}  // namespace moiety::formats
