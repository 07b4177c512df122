#include "src/cpu/sums.h"

#include <algorithm>
#include <array>

#include "src/cpu/dispatch.h"
#include "src/cpu/threads.h"

namespace moiety::cpu {
namespace {

void sum_rows(DType type, const ColumnSumParams& p, i32 first, i32 end, float* __restrict sums) {
  std::fill_n(sums, p.columns, 0.0F);
  for (i32 row = first; row < end; ++row) {
    const i32 from = p.gather != nullptr ? p.gather[row] : row;
    const float scale = p.row_scale != nullptr ? p.row_scale[row] : 1;
    with_float_type(type, [&, y = p.y, columns = p.columns]<DType kType>() {
      for (i32 i = 0; i < columns; ++i) sums[i] += scale * y.load(kType, from, i);
    });
  }
}

float dot(const RowSumSpec& spec, const RowSumParams& p, i32 left_row, i32 right_row) {
  constexpr i32 kLanes = 16;  // independent sums, so that the loop vectorises
  float sums[kLanes] = {};
  with_float_type(spec.left, [&]<DType kLeft>() {
    with_float_type(spec.right, [&]<DType kRight>() {
      for (i64 first = 0; first < p.columns; first += kLanes) {
        for (i64 i = 0; i < lesser<i64>(kLanes, p.columns - first); ++i)
          sums[i] += p.left.load(kLeft, left_row, first + i) * p.right.load(kRight, right_row, first + i);
      }
    });
  });
  float sum = 0;
  for (const float lane : sums) sum += lane;
  return sum;
}

}  // namespace

void sum_columns(const ColumnSumSpec& spec, const ColumnSumParams& p) {
  if (p.groups == 0 || p.columns == 0) return;
  std::array<GroupRows, kMaxExperts> groups;
  for (i32 group = 0, before = 0; group < p.groups; before = groups[group++].end)
    groups[group] = p.grouping().after(before, group);
  const auto piece_of = [&](i32 group) { return first_piece(group, groups[group].begin); };

  const i32 numbers = first_piece(p.groups, groups[p.groups - 1].end);
  for_each_row(numbers, i64{lesser(kPieceRows, p.rows)} * p.columns, [&](i32 piece) {
    const auto* const next = std::partition_point(
        groups.data(), groups.data() + p.groups,
        [&](const GroupRows& rows) { return piece_of(static_cast<i32>(&rows - groups.data())) <= piece; });
    const auto group = static_cast<i32>(next - groups.data()) - 1;
    const auto [begin, end] = groups[group];
    const i32 first = begin + (piece - piece_of(group)) * kPieceRows;
    if (first < end) sum_rows(spec.input, p, first, lesser(first + kPieceRows, end), p.piece(piece));
  });

  for_each_row(p.groups, p.columns, [&](i32 group) {
    const i32 pieces = ceil_div(groups[group].size(), kPieceRows);
    float* const sums = p.piece(piece_of(group));
    for (i32 piece = 1; piece < pieces; ++piece) {
      const float* const part = p.piece(piece_of(group) + piece);
      for (i32 i = 0; i < p.columns; ++i) sums[i] += part[i];
    }
    for (i32 i = 0; i < p.columns; ++i) p.out.store(p.output, group, i, pieces > 0 ? sums[i] : 0);
  });
}

void finish_row_sums(const RowSumSpec& spec, const RowSumParams& p) {
  const i32 used_rows = p.row_of_slot == nullptr ? p.grouping().end() : 0;
  for_each_row(p.slot_count(), i64{1} + p.part_count + p.columns, [&](i32 slot) {
    const i32 row = p.row_of(slot, used_rows);
    const i32 right_row = spec.has_dot() ? p.right_row(slot, row) : -1;
    p.finish(slot, row, right_row >= 0 ? dot(spec, p, slot / p.slots.top_k, right_row) : 0);
  });
}

}  // namespace moiety::cpu
