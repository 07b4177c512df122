// Moving quantized weights from one way of storing them to another, with no value changed. Importing,
// packing, unpacking, cutting and joining are all these passes of independent tasks, which every back end
// runs.
#pragma once

#include "kernels/common/formats/stored_array.h"

namespace moiety::transfer {

enum class Pass : u8 {
  codes,   // a task is a segment of a row
  values,  // a task is one scale, zero or group
  find,    // a task is a segment of a row; nothing is moved
  // These two work out the destination's ColumnOrder from the source, its dense groups. A task is a group.
  count,
  deal,
};

constexpr i32 kSegment = 32;  // columns

// A GPU's block takes a tile of tasks, and each warp 8 rows of it: for codes, that is one packed unit. The
// tile is tall so that it reads whole sectors of checkpoints whose rows lie side by side.
constexpr int kTileRows = 64;
constexpr int kTileColumns = packed::kDepth / kSegment;
constexpr int kThreads = kTileRows * kTileColumns;

// The rows of the destination that a pass writes, and where they come from.
struct Window {
  i32 experts, rows;
  i32 first_row;           // of the destination, and a multiple of its blocks; or where `find` starts
  bool is_last;            // no rows follow, so it also writes the padding of packed units
  const i32* source_rows;  // for each row; null for the first ones, in order
  i32 first_column;        // of the source
};

// Each integer, less the number of its run of columns, should be from `least` to `most`.
struct Expected {
  i64 least, most;
  i32 run = kMaxExtent;
};

struct Task {
  i32 expert, row, column;
};

struct Params {
  Pass pass;
  StoredArray from, to;
  Window window;
  Bounds bounds;  // of a packed destination. They start as zeros, and the passes raise them
  Expected expected;
  u64* found;  // likewise raised, to the complement of the first unexpected element's index

  MOIETY_INLINE bool packs() const { return to.encoding == Encoding::units; }

  // There are `window.experts * task_rows() * task_columns()` tasks.
  MOIETY_INLINE i32 task_rows() const {
    const i32 end = window.first_row + window.rows;
    if (packs() && window.is_last) return round_up(end, packed::kRows) - window.first_row;
    return static_cast<i32>(ceil_div<i64>(window.rows, to.block_rows));
  }
  MOIETY_INLINE i32 task_columns() const {
    if (pass == Pass::find) return ceil_div(from.columns, kSegment);
    if (pass == Pass::count || pass == Pass::deal) return 1;
    const i32 columns = packs() ? round_up(to.columns, packed::kDepth) : to.columns;
    return static_cast<i32>(ceil_div<i64>(columns, pass == Pass::codes ? kSegment : to.block_columns));
  }

  MOIETY_INLINE i32 source_row(i32 row) const {
    return window.source_rows != nullptr ? window.source_rows[row] : row;
  }

  // Of a code. A place that is padding has -1.
  MOIETY_INLINE i32 source_column(i32 expert, i32 column) const {
    if (to.order.present()) column = to.order.column_of_place(expert)[column] - 1;
    if (column < 0) return -1;
    column += window.first_column;
    return from.order.present() ? from.order.place_in(from.order_of(expert).place_of_column(0)[column])
                                : column;
  }

  // Of the value that starts at this column of the destination. It is past the source's if there is none.
  MOIETY_INLINE i64 source_of_value(i32 expert, i64 column) const {
    if (!to.indexed && !to.order.present()) return window.first_column + column;
    const i64 group = to.indexed
                          ? column
                          : ColumnOrder::index_in(to.order.group_of_run(expert)[column / ColumnOrder::kRun]);
    if (!from.order.present()) return group * from.group_size;
    return ColumnOrder::index_in(group < from.order.groups ? from.order_of(expert).start_of_group(0)[group]
                                                           : 0);
  }
};

// The two atomic operations commute, so no result depends on the order of the tasks.
template <class Word>
MOIETY_INLINE void raise_to(Word* word, Word value) {
#ifdef __CUDA_ARCH__
  if (*static_cast<volatile Word*>(word) >= value) return;
  if constexpr (sizeof(Word) == sizeof(u32)) {
    atomicMax(word, value);
  } else {
    atomicMax(reinterpret_cast<unsigned long long*>(word), static_cast<unsigned long long>(value));
  }
#else
  Word seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < value &&
         !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

MOIETY_INLINE void mark_as_nan(const Bounds& bounds, i32 expert, i32 row) {
  raise_to(bounds.of(expert) + Bounds::kAnyNan, 1U);
  u32* const word = bounds.of(expert) + Bounds::kNanRows + row / 32;
#ifdef __CUDA_ARCH__
  atomicOr(word, 1U << row % 32);
#else
  __atomic_fetch_or(word, 1U << row % 32, __ATOMIC_RELAXED);
#endif
}

// A segment's codes in the order of their columns, and then zeros. kCodes stands for all the types that are
// packed alike.
template <DType kCodes>
class Segment {
 public:
  MOIETY_INLINE Segment(const StoredArray& from, const Matrix& matrix, i32 row, i32 column, i32 count) {
    if (const char* const bytes = bytes_at(from, matrix, row, column);
        count == kSegment && is_aligned(bytes, kVectorBytes)) {
      MOIETY_UNROLL
      for (int i = 0; i < kVectors; ++i) vectors_[i] = reinterpret_cast<const Vector*>(bytes)[i];
      return;
    }
    const bool from_awq = from.encoding == Encoding::words_of_awq_rows;
    if (count == kSegment && (from_awq || (from.encoding == Encoding::elements && !is_paired(from.type)))) {
      const int nibble = from_awq ? StoredArray::awq_place(row) : 0;
      gather(matrix.address(DType::uint8, from_awq ? row / 8 : row, column) + nibble / 2,
             matrix.column_stride, nibble % 2 * 4, from_awq ? kSigns : 0);
      return;
    }
    MOIETY_UNROLL
    for (int i = 0; i < kWords; ++i)
      word(i) = read_word(from, matrix, row, column + i * kPerWord, count - i * kPerWord);
  }

  MOIETY_INLINE Segment() : vectors_{} {}

  // Code by code, where either side is sorted. `column` is the destination's.
  MOIETY_INLINE Segment(const Params& p, i32 expert, i32 row, i32 column, i32 count) : vectors_{} {
    const Matrix matrix = p.from.of_expert(expert);
    MOIETY_NO_UNROLL
    for (int i = 0; i < kWords; ++i) {
      u32 codes = 0;
      MOIETY_NO_UNROLL
      for (int j = 0; j < lesser(count - i * kPerWord, int{kPerWord}); ++j) {
        const i32 source = p.source_column(expert, column + i * kPerWord + j);
        if (source >= 0) codes |= (static_cast<u32>(p.from.read(matrix, row, source)) & kMask) << j * kBits;
      }
      MOIETY_UNROLL  // registers cannot be indexed at run time
          for (int next = 1; next < kWords; ++next) word(next - 1) = word(next);
      word(kWords - 1) = codes;
    }
  }

  MOIETY_INLINE void write_plain(const Matrix& matrix, i32 row, i32 column, i32 count) {
    char* const bytes = matrix.address(DType::uint8, row, column / kPerByte);
    if (count == kSegment && is_aligned(bytes, kVectorBytes)) return write_whole(bytes);
    MOIETY_UNROLL
    for (int i = 0; i < 4 * kWords; ++i) {
      if (i * kPerByte < count) bytes[i] = static_cast<char>(word(i / 4) >> i % 4 * 8);
    }
  }

  MOIETY_INLINE void write_packed(const Matrix& matrix, i32 row, i32 column, bool in_order) {
    constexpr packed::Unit kUnit{kCodes};
    if (in_order) return write_whole(packed::byte_at(kUnit, matrix, row, column));
    constexpr int kPairs = kUnit.word_pairs();
    char* const unit = packed::unit_at(matrix, row, column);
    const int first_word = column % packed::kDepth / (8 * kPairs);
    MOIETY_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int lane = i % packed::kRowLanes, own_word = i / packed::kRowLanes;
      u32 pairs = 0;
      MOIETY_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const int first = (own_word * kPairs + pair) * 8 + 2 * lane;
        pairs |= kUnit.as_pair(code(first) | code(first + 1) << kUnit.second_at(), pair);
      }
      *reinterpret_cast<u32*>(unit + packed::Unit::word_at(row % packed::kRows * packed::kRowLanes + lane,
                                                           first_word + own_word)) = pairs;
    }
  }

  MOIETY_INLINE bool has_non_finite(DType fp8) {
    NonFiniteCodes seen;
    MOIETY_UNROLL
    for (int i = 0; i < kWords; ++i) seen.add(fp8, word(i));
    return seen.any();
  }

 private:
  static constexpr int kBits = is_paired(kCodes) ? 4 : 8;
  static constexpr u32 kMask = (1U << kBits) - 1;
  static constexpr u32 kSigns = ~0U / kMask << (kBits - 1);  // flipping them takes away half the range
  static constexpr int kPerByte = 8 / kBits, kPerWord = 32 / kBits;
  static constexpr int kWords = kSegment / kPerWord, kVectors = kWords / 4;

  struct alignas(kVectorBytes) Vector {
    u32 words[4];
  };

  MOIETY_INLINE u32& word(int index) { return vectors_[index / 4].words[index % 4]; }
  MOIETY_INLINE u32 code(int index) { return word(index / kPerWord) >> index % kPerWord * kBits & kMask; }

  MOIETY_INLINE void write_whole(char* bytes) const {
    MOIETY_UNROLL
    for (int i = 0; i < kVectors; ++i) reinterpret_cast<Vector*>(bytes)[i] = vectors_[i];
  }

  static MOIETY_INLINE bool is_aligned(const char* address, u64 bytes) {
    return address != nullptr && reinterpret_cast<u64>(address) % bytes == 0;
  }

  // Null unless the codes from `column` on lie there as they do in a segment.
  static MOIETY_INLINE const char* bytes_at(const StoredArray& from, const Matrix& matrix, i32 row,
                                            i32 column) {
    const bool alike = from.encoding == Encoding::elements && is_paired(from.type) == is_paired(kCodes) &&
                       from.column_stride == 1 && column % kPerByte == 0;
    return alike ? matrix.address(DType::uint8, row, column / kPerByte) : nullptr;
  }

  // One code from each of evenly spaced bytes. With no branch among the loads, they are all in flight at
  // once.
  MOIETY_INLINE void gather(const char* first, i64 stride, int shift, u32 flips) {
    MOIETY_UNROLL
    for (int i = 0; i < kWords; ++i) {
      u32 codes = 0;
      MOIETY_UNROLL
      for (int j = 0; j < kPerWord; ++j, first += stride)
        codes |= (static_cast<u8>(*first) >> shift & kMask) << j * kBits;
      word(i) = codes ^ flips;
    }
  }

  static MOIETY_INLINE u32 read_word(const StoredArray& from, const Matrix& matrix, i32 row, i32 column,
                                     i32 count) {
    if (count >= kPerWord) {
      if (const char* const bytes = bytes_at(from, matrix, row, column); is_aligned(bytes, sizeof(u32)))
        return *reinterpret_cast<const u32*>(bytes);
      if (from.encoding == Encoding::words_of_columns && column % kPerWord == 0)
        return from.word(matrix, row, column / kPerWord) ^ kSigns;
      if (from.encoding == Encoding::units && column % kPerWord == 0) {
        if (!from.unit.in_order()) return unpack_word(matrix, row, column);
        return *reinterpret_cast<const u32*>(packed::byte_at({kCodes}, matrix, row, column));
      }
    }
    u32 codes = 0;
    MOIETY_NO_UNROLL
    for (int i = 0; i < lesser(count, int{kPerWord}); ++i)
      codes |= (static_cast<u32>(from.read(matrix, row, column + i)) & kMask) << i * kBits;
    return codes;
  }

  // Neighbouring lanes hold its pairs of columns, at the same place in their words.
  static MOIETY_INLINE u32 unpack_word(const Matrix& matrix, i32 row, i32 column) {
    constexpr packed::Unit kUnit{kCodes};
    const int pair = column % packed::kDepth / 8;
    const int lane = row % packed::kRows * packed::kRowLanes + column % 8 / 2;
    const char* const first =
        packed::unit_at(matrix, row, column) + packed::Unit::word_at(lane, pair / kUnit.word_pairs());
    u32 codes = 0;
    MOIETY_UNROLL
    for (int i = 0; i < kPerWord / 2; ++i) {
      const u32 both = kUnit.pair_in(*reinterpret_cast<const u32*>(first + packed::Unit::word_at(i, 0)),
                                     pair % kUnit.word_pairs());
      codes |= (kUnit.code_in(both, 0) | kUnit.code_in(both, 1) << kBits) << 2 * i * kBits;
    }
    return codes;
  }

  Vector vectors_[kVectors];
};

template <DType kCodes>
MOIETY_INLINE void move_codes(const Params& p, Task task) {
  const i32 row = p.window.first_row + task.row, column = task.column * kSegment;
  const i32 count = task.row < p.window.rows ? lesser(p.to.columns - column, i32{kSegment}) : 0;
  Segment<kCodes> segment;
  if (count > 0 && (p.from.order.present() || p.to.order.present())) {
    segment = {p, task.expert, p.source_row(task.row), column, count};
  } else if (count > 0) {
    segment = {p.from, p.from.of_expert(task.expert), p.source_row(task.row), p.window.first_column + column,
               count};
  }
  const Matrix to = p.to.of_expert(task.expert);
  if (!p.packs()) return segment.write_plain(to, row, column, count);
  segment.write_packed(to, row, column, p.to.unit.in_order());
  if (is_fp8(p.to.type) && segment.has_non_finite(p.to.type)) mark_as_nan(p.bounds, task.expert, row);
}

// Where a scale covers more than the destination's blocks, it is repeated.
MOIETY_INLINE u32 read_value(const Params& p, Task task) {
  const StoredArray &from = p.from, &to = p.to;
  const i64 row = i64{task.row} * to.block_rows, own_column = i64{task.column} * to.block_columns;
  if (row >= p.window.rows || own_column >= to.columns) return 0;
  const i64 column = p.source_of_value(task.expert, own_column);
  if (column >= from.columns) return 0;
  const auto value = static_cast<u32>(from.read(from.of_expert(task.expert),
                                                p.source_row(static_cast<i32>(row)) / from.block_rows,
                                                static_cast<i32>(column) / from.block_columns));
  if (to.type == DType::fp32 && from.type == DType::bf16) return bits_of(bf16_to_float(value));
  if (to.type == DType::fp32 && from.type == DType::fp16) return bits_of(fp16_to_float(value));
  return value;
}

// Block-scaled MMA reads NVFP4's scales as unsigned. So the sign of one goes to its codes, which an earlier
// pass has written. Returns what is left of the scale.
MOIETY_INLINE u32 hand_sign_to_codes(const StoredArray& scales, Task task, i32 row, u32 scale) {
  constexpr u32 kSign = 0x80;
  if ((scale & kSign) == 0) return scale;
  char* const codes =
      packed::byte_at(scales.unit, scales.of_expert(task.expert), row, task.column * scales.block_columns);
  *reinterpret_cast<u64*>(codes) ^= 0x8888888888888888;
  return scale ^ kSign;
}

MOIETY_INLINE void move_value(const Params& p, Task task) {
  const StoredArray& to = p.to;
  u32 value = read_value(p, task);
  const i32 row = p.window.first_row / to.block_rows + task.row;
  if (to.unit.in_order() && to.type == DType::e4m3) value = hand_sign_to_codes(to, task, row, value);
  char* const at = to.address(to.of_expert(task.expert), row, task.column);
  switch (bytes_of(to.type)) {
    case 1: *at = static_cast<char>(value); break;
    case 2: *reinterpret_cast<u16*>(at) = static_cast<u16>(value); break;
    default: *reinterpret_cast<u32*>(at) = value;
  }
  if (!p.packs() || to.type == DType::int16) return;
  // One byte for each row fills half a vector, and the other half is padding.
  if (bytes_of(to.type) == 1 && to.block_columns == packed::kDepth) at[packed::kRows] = 0;

  const float weight = to.offset == to.unit.scales() ? 1 : Bounds::kZeroWeight;
  const u32 magnitude = bits_of(load_scale(to.type, at, 0) * weight) & ~kFloatSign;
  if (magnitude <= bits_of(Bounds::kMostUnit)) {
    raise_to(p.bounds.of(task.expert) + Bounds::kUnit, round_up(magnitude, 1U << 23));
  } else if (Bounds::marks_rows(to.unit)) {
    mark_as_nan(p.bounds, task.expert, row);
  }
}

// Of a whole segment of bytes, whose loads are all in flight at once.
MOIETY_INLINE bool bytes_are_expected(const Params& p, const char* first) {
  const i32 offset = p.from.type == DType::int8 ? 128 : 0;
  i32 least = 255, most = 0;
  MOIETY_UNROLL
  for (int i = 0; i < kSegment; ++i, first += p.from.column_stride) {
    const i32 value = static_cast<u8>(*first) ^ offset;
    least = lesser(least, value), most = greater(most, value);
  }
  return least - offset >= p.expected.least && most - offset <= p.expected.most;
}

MOIETY_INLINE void find_unexpected(const Params& p, Task task) {
  const Matrix matrix = p.from.of_expert(task.expert);
  const i32 first = task.column * kSegment, end = lesser(first + kSegment, p.from.columns);
  const auto [least, most, run] = p.expected;
  const i32 row = p.window.first_row + task.row;
  const bool whole_bytes = is_narrow(p.from.type) && run == kMaxExtent && end - first == kSegment;
  if (whole_bytes && bytes_are_expected(p, p.from.address(matrix, row, first))) return;
  MOIETY_NO_UNROLL
  for (i32 column = first; column < end; ++column) {
    const i64 value = p.from.read(matrix, row, column);
    const i32 own_run = run == kMaxExtent ? 0 : column / run;
    if (value >= least + own_run && value <= most + own_run) continue;
    return raise_to(
        p.found, ~static_cast<u64>((i64{task.expert} * p.window.rows + task.row) * p.from.columns + column));
  }
}

MOIETY_INLINE void sort_columns(const Params& p, Task task) {
  const auto* const named = static_cast<const i32*>(p.from.of_expert(task.expert).data);
  if (p.pass == Pass::count) return p.to.order.count(named, task.expert, task.row);
  p.to.order.deal(named, task.expert, task.row);
}

MOIETY_INLINE void run(const Params& p, Task task) {
  if (p.pass == Pass::count || p.pass == Pass::deal) return sort_columns(p, task);
  if (p.pass == Pass::find) return find_unexpected(p, task);
  if (p.pass == Pass::values) return move_value(p, task);
  if (p.to.type == DType::e2m1x2) return move_codes<DType::e2m1x2>(p, task);
  return is_paired(p.to.type) ? move_codes<DType::uint4x2>(p, task) : move_codes<DType::uint8>(p, task);
}

// The tiles of one expert.
MOIETY_INLINE i64 tiles_of(const Params& p) {
  return i64{ceil_div(p.task_rows(), kTileRows)} * ceil_div(p.task_columns(), kTileColumns);
}

}  // namespace moiety::transfer
