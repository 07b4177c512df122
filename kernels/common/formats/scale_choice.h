// Choosing a block's scale. Codes of 8 bits take the scale that just covers the block. With 4 bits it pays to
// clip a few weights for the sake of finer steps, so several scales are tried, and the least squared error
// wins.
#pragma once

#include "kernels/common/formats/conversion.h"

namespace moiety::conversion {

// The weights under one scale.
class Block {
 public:
  MOIETY_INLINE Block(const Params& p, Task task)
      : type_(p.type),
        values_(p.values.matrix(p.type, task.expert)),
        first_row_(task.row * p.scales.scales.block_rows),
        first_column_(task.column * p.scales.scales.block_columns),
        rows_(lesser(p.scales.scales.block_rows, p.n - first_row_)),
        columns_(lesser(p.scales.scales.block_columns, p.k - first_column_)) {}

  MOIETY_INLINE i32 first_row() const { return first_row_; }

  // Calls `visit(value)` for each weight, and `end_run()` after at most kRun of them.
  static constexpr i32 kRun = 64;
  template <class Visit, class EndRun>
  MOIETY_INLINE void for_each(const Visit& visit, const EndRun& end_run) const {
    for (i32 row = first_row_; row < first_row_ + rows_; ++row) {
      for (i32 first = 0; first < columns_; first += kRun) {
        const i32 count = lesser(columns_ - first, i32{kRun});
        const char* const start = values_.address(type_, row, first_column_ + first);
        // The CPU vectorises a loop only if its type and stride are constants.
        if (type_ == DType::bf16 && values_.column_stride == 1) {
          for (i32 i = 0; i < count; ++i) visit(load_float(DType::bf16, start, i));
        } else {
          for (i32 i = 0; i < count; ++i) visit(load_float(type_, start, i * values_.column_stride));
        }
        end_run();
      }
    }
  }

 private:
  DType type_;
  Matrix values_;
  i32 first_row_, first_column_, rows_, columns_;
};

// It always includes 0.
struct Interval {
  float low = 0, high = 0;

  MOIETY_INLINE float peak() const { return greater(high, -low); }
};

MOIETY_INLINE Interval interval_of(const Block& block) {
  Interval interval;
  block.for_each(
      [&](float value) {
        interval = {lesser(interval.low, value), greater(interval.high, value)};
      },
      [] {});
  return interval;
}

struct Candidate {
  float scale;
  i32 zero_point = 0;
};

// Errors are summed as integers, in fractions of a scale. A GPU would fuse the products and sums of floats,
// and so might choose another scale than the CPU.
constexpr short kFractions = 256;

// More of them would cut the error by under a hundredth.
constexpr int kCandidates = 8;

// What is lost, but for its sign, when `value` is rounded to a code of 4 bits, whose zero point is `zero`.
// All three count fractions.
template <DType kCodes>
MOIETY_INLINE short rounding_error(short value, short zero) {
  if constexpr (kCodes == DType::e2m1x2) {
    const auto magnitude = greater(value, static_cast<short>(-value));
    const short half_step = magnitude < 2 * kFractions   ? kFractions / 4
                            : magnitude < 4 * kFractions ? kFractions / 2
                                                         : kFractions;
    const auto nearest = static_cast<short>((magnitude + half_step) & -2 * half_step);
    return static_cast<short>(magnitude - lesser<short>(nearest, 6 * kFractions));
  } else {
    const auto code = static_cast<short>(value + zero);
    const auto nearest = static_cast<short>((code + kFractions / 2) & -kFractions);
    return static_cast<short>(code - greater<short>(lesser<short>(nearest, 7 * kFractions), -8 * kFractions));
  }
}

// No weight may be over 30 times the scale, which keeps the integers in range.
template <DType kCodes>
MOIETY_INLINE i64 squared_error(const Block& block, Candidate candidate) {
  const auto zero = static_cast<short>(candidate.zero_point * kFractions);
  i64 sum = 0;
  u32 of_run = 0;
  block.for_each(
      [&](float value) {
        const short error =
            rounding_error<kCodes>(static_cast<short>(value / candidate.scale * kFractions), zero);
        of_run += error * error;
      },
      [&] {
        sum += of_run;
        of_run = 0;
      });
  return sum;
}

// Which of `candidate(0)` to `candidate(count - 1)` has the least squared error. The first wins among equals.
template <DType kCodes, class Candidates>
MOIETY_INLINE int best_of(const Block& block, int count, const Candidates& candidate) {
  const float unit = candidate(0).scale;
  int best = 0;
  float least = float_of(kFloatInfinity);
  MOIETY_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    const Candidate each = candidate(i);
    const float size = each.scale / unit;
    const float error = static_cast<float>(squared_error<kCodes>(block, each)) * (size * size);
    best = error < least ? i : best;
    least = lesser(least, error);
  }
  return best;
}

// The positive scale of `type` that is nearest to `wanted`, or the next one up if `steps` of the nearest
// would fall short by over a quarter of a step. Only a 16-bit scale can.
MOIETY_INLINE float rounded_scale(DType type, float wanted, float steps) {
  wanted = greater(wanted, kSmallestNormal);
  if (type == DType::fp32) return wanted;
  u16 bits = type == DType::bf16 ? float_to_bf16(wanted) : float_to_fp16(wanted);
  const auto value = [&] { return type == DType::bf16 ? bf16_to_float(bits) : fp16_to_float(bits); };
  if (wanted / value() > 1 + 0.25F / steps) ++bits;
  return value();
}

// An e8m0 code: the least that clips nothing, or for FP4 perhaps the one below.
MOIETY_INLINE u32 power_of_two_scale(const Block& block, DType codes) {
  const u32 covering = microscale_for(codes, bits_of(interval_of(block).peak()));
  if (codes != DType::e2m1x2 || covering == 0) return covering;
  return covering - best_of<DType::e2m1x2>(
                        block, 2, [&](int i) { return Candidate{decode(DType::e8m0, covering - i)}; });
}

// An e4m3 code, near the one that takes the peak to FP4's 6. Those above take it towards 4, where the steps
// are finer.
MOIETY_INLINE u32 nvfp4_scale(const Block& block, float global, bool divides) {
  constexpr i32 kLargestCode = kFp8Nan - 1;
  const float wanted = interval_of(block).peak() / largest_of(DType::e2m1x2);
  const auto nearest = static_cast<i32>(encode(DType::e4m3, divides ? wanted * global : wanted / global));
  const auto code = [&](int i) {
    return greater(lesser(nearest + (i + 1) % kCandidates - 1, kLargestCode), 1);
  };
  return code(best_of<DType::e2m1x2>(block, kCandidates, [&](int i) {
    const float scale = decode(DType::e4m3, code(i));
    return Candidate{divides ? scale / global : scale * global};
  }));
}

// The first candidate takes the peak to the largest code. There is one more negative code, so each of INT4's
// others has the sign that takes the peak to the negative side: 7.5, 8, 8.25, 8.5, 8.75, 9.5 or 10.25 steps
// from zero.
MOIETY_INLINE Candidate symmetric_scale(const Block& block, DType codes, DType type) {
  const Interval interval = interval_of(block);
  const auto candidate = [&](int i) {
    const int quarters = i < 2 ? 28 + 2 * i : i < 6 ? 30 + i : 20 + 3 * i;
    const float steps = i == 0 ? largest_of(codes) : static_cast<float>(quarters) / 4;
    const float scale = rounded_scale(type, interval.peak() / steps, steps);
    return Candidate{i > 0 && interval.high > -interval.low ? -scale : scale};
  };
  return candidate(codes == DType::int4x2 ? best_of<DType::int4x2>(block, kCandidates, candidate) : 0);
}

// The first candidate spreads the interval over all the codes. INT4's others spread it over 15.5 to 18.5
// steps, with the codes in the middle.
MOIETY_INLINE Candidate scale_and_zero_point(const Block& block, DType codes, DType type) {
  const Interval interval = interval_of(block);
  const float largest = largest_of(codes);
  const auto candidate = [&](int i) {
    const float steps = 2 * largest + 1 + static_cast<float>(i) / 2;
    const float scale = rounded_scale(type, interval.high / steps - interval.low / steps, steps);
    const float low = interval.low / scale, high = interval.high / scale;
    if (i == 0) return Candidate{scale, nearest_integer(-low - largest - 1)};
    return Candidate{scale, greater(lesser(nearest_integer((low + high + 1) / -2), 7), -8)};
  };
  return candidate(codes == DType::int4x2 ? best_of<DType::int4x2>(block, kCandidates, candidate) : 0);
}

MOIETY_INLINE void choose_scale(const Params& p, Task task) {
  const auto& [grid, zeros, globals, groups, globals_divide, bounds, order] = p.scales;
  const i64 index = (i64{task.expert} * grid.rows + task.row) * grid.columns + task.column;
  const Block block(p, task);
  if (grid.type == DType::e8m0) {
    static_cast<u8*>(grid.data)[index] = power_of_two_scale(block, p.codes.type);
  } else if (grid.type == DType::e4m3) {
    const float global =
        static_cast<const float*>(globals.data)[globals.start_of(task.expert, block.first_row())];
    static_cast<u8*>(grid.data)[index] = nvfp4_scale(block, global, globals_divide);
  } else if (zeros.present()) {
    const Candidate chosen = scale_and_zero_point(block, p.codes.type, grid.type);
    store_float(grid.type, grid.data, index, chosen.scale);
    static_cast<short*>(zeros.data)[index] = static_cast<short>(chosen.zero_point);
  } else {
    store_float(grid.type, grid.data, index, symmetric_scale(block, p.codes.type, grid.type).scale);
  }
}

}  // namespace moiety::conversion
