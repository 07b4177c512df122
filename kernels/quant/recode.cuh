// Rewrites the rows of x; see recode::Spec. A warp takes one task after another, and a lane 16 columns of it.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/device/elements.cuh"
#include "kernels/device/fp8.cuh"
#include "kernels/device/groups.cuh"
#include "kernels/device/microscales.cuh"
#include "kernels/device/reduce.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/ptx/cache.cuh"

namespace moiety::recode {

using Values = float[kLength];

// Like InputScales::start_of, for the group that holds `row`, and by a whole warp.
MOIETY_DEVICE GroupStart start_of_row(const Params& p, i32 row) {
  const Groups groups = p.grouping();
  GroupStart start{};
  for (i32 first = 0; p.x_scales.swizzled_bytes > 0 && first < p.groups; first += kWarpSize) {
    const i32 group = first + lane_index();
    const GroupRows own = rows_of_entry(groups, group, groups.entry_or_rest(group), start.row);
    const i32 earlier_rows = own.end <= row ? own.size() : 0;
    start.padded_row += last_lane(running_sum<i64>(round_up(earlier_rows, scale_layout::kTileRows)));
    // The first group that ends past the row holds it. If none does, the rows that are left over do.
    const u32 later = __ballot_sync(kAllLanes, own.end > row);
    if (later != 0)
      return {__shfl_sync(kAllLanes, own.begin, __ffs(static_cast<int>(later)) - 1), start.padded_row};
    start.row = last_lane(own.end);
  }
  return start;
}

// The bytes of a lane's narrow codes. Past the end of the row they are 0.
MOIETY_DEVICE uint4 load_codes(const Params& p, i32 row, i32 column) {
  constexpr int kPerByte = is_paired(kSpec.input) ? 2 : 1;
  const char* const from = p.x.address(kSpec.input, row, column / kPerByte);
  if (kSpec.vectorized && kPerByte == 1) return *reinterpret_cast<const uint4*>(from);
  if (kSpec.vectorized) {
    const uint2 half = *reinterpret_cast<const uint2*>(from);
    return {half.x, half.y};
  }
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < kLength / kPerByte; ++i) {
    if (column + i * kPerByte < p.columns)
      words[i / 4] |= u32{static_cast<u8>(from[i * p.x.column_stride])} << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

MOIETY_DEVICE void load_values(const Params& p, i32 row, i32 column, Values& values) {
  Elements<kSpec.input, kLength> elements;
  if (kSpec.vectorized && column < p.columns) elements.load(p.x, row, column);
  [[maybe_unused]] const char* from = p.x.address(kSpec.input, row, column);
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    values[i] = kSpec.vectorized         ? elements[i]
                : column + i < p.columns ? load_float(kSpec.input, from, 0)
                                         : 0;
    if constexpr (!kSpec.vectorized) ptx::advance(from, p.x.column_stride * bytes_of(kSpec.input));
  }
}

MOIETY_DEVICE void store_codes(const Params& p, i32 row, i32 column, uint4 codes, float scale) {
  *reinterpret_cast<uint4*>(p.out.address(kSpec.output, row, column)) =
      kSpec.zips ? fp8::zipped(codes) : codes;
  if (kSpec.span == ScaleSpan::row ? column == 0 : column % kFp8Block == 0)
    p.out_scales.store(DType::fp32, row, column / kFp8Block, scale);
}

MOIETY_DEVICE void quantize_block(const Params& p, i32 row, i32 column) {
  Values values;
  load_values(p, row, column, values);
  const float scale = p.x_scales.single_or(fp8::scale_for<fp8::kBlockLanes>(fp8::peak_of(values)));
  if (column < p.columns) store_codes(p, row, column, fp8::quantize(values, scale), scale);
}

// A lane's part of some adjacent segments, whose loads are all in flight at once.
class Batch {
 public:
  static constexpr int kSegments = kSpec.vectorized ? 3 : 1;  // more would spill beside a sort
  static constexpr i32 kColumns = kSegments * kSegment;

  MOIETY_DEVICE void load(const Params& p, i32 row, i32 first_column) {
    first_column_ = first_column;
    if constexpr (!kSpec.vectorized) load_values(p, row, first_column, values_);
#pragma unroll
    for (int i = 0; i < kSegments && kSpec.vectorized; ++i) {
      if (first_column + i * kSegment < p.columns) elements_[i].load(p.x, row, first_column + i * kSegment);
    }
  }

  // Calls `visit(column, values)` for those inside the row.
  template <class Visit>
  MOIETY_DEVICE void for_each(const Params& p, const Visit& visit) const {
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      const i32 column = first_column_ + segment * kSegment;
      if (column >= p.columns) return;
      Values values;
#pragma unroll
      for (int i = 0; i < kLength; ++i) values[i] = kSpec.vectorized ? elements_[segment][i] : values_[i];
      visit(column, values);
    }
  }

 private:
  Elements<kSpec.input, kLength> elements_[kSegments];
  Values values_ = {};  // instead, if they are not loaded in vectors
  i32 first_column_ = 0;
};

// The second pass goes backwards. It finds the last batch in registers, and those before it most likely in
// L2.
MOIETY_DEVICE void quantize_row(const Params& p, i32 row, i32 own_column) {
  const i32 last = (p.columns - 1) / Batch::kColumns * Batch::kColumns;
  Batch batch;
  float peak = 0;
#pragma unroll 1
  for (i32 first = p.x_scales.present() ? last : 0; first <= last; first += Batch::kColumns) {
    batch.load(p, row, first + own_column);
    batch.for_each(p, [&](i32 /*column*/, const Values& values) { peak = fp8::peak_of(values, peak); });
  }
  const float scale = p.x_scales.single_or(fp8::scale_for<kWarpSize>(peak));
#pragma unroll 1
  for (i32 first = last; first >= 0; first -= Batch::kColumns) {
    if (first != last) batch.load(p, row, first + own_column);
    batch.for_each(p, [&](i32 column, const Values& values) {
      store_codes(p, row, column, fp8::quantize(values, scale), scale);
    });
  }
}

MOIETY_DEVICE void round_block(const Params& p, i32 row, i32 column) {
  if (column >= p.columns) return;
  Values values;
  load_values(p, row, column, values);
  const float scale = p.x_scales.single_or(1);
#pragma unroll
  for (float& value : values) value = rounded(value, scale);
  Elements<kSpec.output, kLength>::store(p.out, row, column, values);
}

// No block of scales is narrower than a lane's columns.
MOIETY_DEVICE void rescale(const Params& p, i32 row, i32 column) {
  const GroupStart start = start_of_row(p, row);
  if (column >= p.columns) return;
  const uint4 codes = load_codes(p, row, column);
  const float scale = p.x_scales.at(start, row, column, p.columns);
  if constexpr (is_narrow(kSpec.output)) {
    store_codes(p, row, column, codes, scale);
  } else {
    constexpr int kBits = is_paired(kSpec.input) ? 4 : 8;
    const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
    Values values;
#pragma unroll
    for (int i = 0; i < kLength; ++i)
      values[i] = decode(kSpec.input, (words[i * kBits / 32] >> i * kBits % 32) % (1U << kBits)) * scale;
    Elements<kSpec.output, kLength>::store(p.out, row, column, values);
  }
}

// Past the end of the row, it pads the scales with zeros.
MOIETY_DEVICE void store_micro(const Params& p, i32 row, i32 column, const micro::Quantized& lane) {
  constexpr i32 kBlock = scale_layout::block_under(kSpec.scales);
  const bool is_inside = column < p.columns;
  if (column % kBlock == 0 && column < round_up(p.columns, packed::kDepth))
    *p.out_scales.address(kSpec.scales, row, column / kBlock) = static_cast<char>(is_inside ? lane.scale : 0);
  if (kSpec.scales_only || !is_inside) return;
  if constexpr (is_paired(kSpec.output)) {
    *reinterpret_cast<uint2*>(p.out.address(kSpec.output, row, column / 2)) = {lane.codes.x, lane.codes.y};
  } else {
    *reinterpret_cast<uint4*>(p.out.address(kSpec.output, row, column)) = lane.codes;
  }
}

MOIETY_DEVICE void quantize_mx(const Params& p, i32 row, i32 column) {
  Values values;
  load_values(p, row, column, values);
  store_micro(p, row, column, micro::to_mx<kSpec.output>(values));
}

// The second pass finds the row in L2.
MOIETY_DEVICE void quantize_nvfp4(const Params& p, i32 row, i32 first_column) {
  Values values;
  u32 peak = 0;
#pragma unroll(kSpec.vectorized ? 2 : 1)
  for (i32 column = first_column; column < p.columns; column += kSegment) {
    load_values(p, row, column, values);
    peak = micro::peak_of(values, peak);
  }
  const float factor = micro::nvfp4_factor(peak), reciprocal = 1 / factor;
  if (first_column == 0) p.out_factors[row] = factor;
#pragma unroll 1
  for (i32 column = first_column; column < round_up(p.columns, packed::kDepth); column += kSegment) {
    load_values(p, row, column, values);
    store_micro(p, row, column, micro::to_nvfp4(values, reciprocal));
  }
}

MOIETY_DEVICE void lay_out_scales(const Params& p, i32 row, i32 column) {
  const GroupStart start = start_of_row(p, row);
  micro::Quantized lane{};
  if (column < p.columns) {
    const float scale = p.x_scales.at(start, row, column, p.columns);
    // The tensor cores would not see the sign of an e4m3 scale, so a negative one becomes NaN.
    lane.scale = kSpec.scales == DType::e8m0 ? bits_of(scale) >> 23
                 : scale < 0                 ? kFp8Nan
                                             : encode(DType::e4m3, fabsf(scale));
    if constexpr (!kSpec.scales_only) lane.codes = load_codes(p, row, column);
  }
  store_micro(p, row, column, lane);
}

// Called by a whole warp. `column` is the lane's first.
MOIETY_DEVICE void take_task(const Params& p, i32 row, i32 column) {
  if constexpr (kSpec.has_factors()) {
    quantize_nvfp4(p, row, column);
  } else if constexpr (kSpec.is_micro() && kSpec.quantizes()) {
    quantize_mx(p, row, column);
  } else if constexpr (kSpec.is_micro()) {
    lay_out_scales(p, row, column);
  } else if constexpr (kSpec.rounds()) {
    round_block(p, row, column);
  } else if constexpr (!kSpec.quantizes()) {
    rescale(p, row, column);
  } else if constexpr (kSpec.span == ScaleSpan::row) {
    quantize_row(p, row, column);
  } else {
    quantize_block(p, row, column);
  }
}

// Called by every block of the grid, each with its own number.
MOIETY_DEVICE void take_tasks(const Params& p, u32 block) {
  constexpr u32 kAhead = 2;  // tasks, whose x is asked for early
  const u32 warps = blockDim.x / kWarpSize, per_row = tasks_per_row(kSpec, p.columns);
  const i64 rows = p.used_rows != nullptr ? *p.used_rows : p.rows;
  if (per_row == 0) return;
  // A task is a row and a segment. Carrying between them spares a division for each.
  struct Task {
    i64 row;
    u32 segment;
  };
  const auto task_of = [&](u32 number) { return Task{number / per_row, number % per_row}; };
  const auto plus = [&](Task a, Task b) {
    const bool carries = a.segment + b.segment >= per_row;
    return Task{a.row + b.row + (carries ? 1 : 0), a.segment + b.segment - (carries ? per_row : 0)};
  };
  const auto column_of = [](Task task) {
    return static_cast<i32>(task.segment) * kSegment + lane_index() * kLength;
  };
  const Task stride = task_of(gridDim.x * warps);
  for (Task task = task_of(block * warps + warp_index()); task.row < rows; task = plus(task, stride)) {
    Task ahead = task;
#pragma unroll
    for (u32 i = 0; i < kAhead; ++i) ahead = plus(ahead, stride);
    if (kSpec.vectorized && !is_paired(kSpec.input) && !kSpec.scales_only && ahead.row < rows &&
        column_of(ahead) < p.columns && lane_index() % 2 == 0)
      ptx::prefetch_line(p.x.address(kSpec.input, ahead.row, column_of(ahead)));
    take_task(p, static_cast<i32>(task.row), column_of(task));
  }
}

}  // namespace moiety::recode
