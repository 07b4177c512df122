// A low-rank adapter adds scale * b[e] @ a[e] to a projection's weights. That matrix is never formed. Three
// products each take one of the two factors, which they see as [rank, width]:
//
//   shrink     shrunk = scale * x @ factor.T    a step of its own, which writes rank-sized rows
//   expand     sums += shrunk @ factor          within a GEMM, as further steps of its K
//   gradient   factor's = shrunk.T @ x          a step of its own, summed over each expert's rows
//
// The forward pass shrinks by a and expands by b. The backward pass shrinks by b and expands by a.
#pragma once

#include "kernels/common/activations/activation.h"
#include "kernels/common/views/groups.h"

namespace moiety {

constexpr int kMaxLoraRank = 256;
// An adapter is one part, or one for the gates and one for the ups. Their shrunk rows lie side by side, each
// padded with zeros to whole steps.
constexpr int kLoraParts = 2;
constexpr int kRankStep = 16;

struct LoraSpec {
  DType shrunk;               // `none` if there is no adapter
  DType factors[kLoraParts];  // `none` for a part that is left out
  bool split;                 // the parts' columns are the gates and the ups. Otherwise each has them all
  GateLayout layout;          // if they are split
  bool by_row;                // each row names its adapter. Otherwise all take the first

  MOIETY_INLINE constexpr bool present() const { return shrunk != DType::none; }
  MOIETY_INLINE constexpr bool has(int part) const { return factors[part] != DType::none; }
  bool operator==(const LoraSpec&) const = default;
};

struct LoraFactor {
  Matrix first;                       // [rank, width]
  i64 adapter_stride, expert_stride;  // the second is 0 if all experts share it
  i32 offset, rank;                   // its columns of the shrunk rows
  float scale;

  MOIETY_INLINE bool holds(i32 shrunk_column) const {
    return shrunk_column >= offset && shrunk_column < offset + rank;
  }
  MOIETY_INLINE Matrix matrix(DType type, i32 adapter, i32 expert) const {
    const i64 elements = adapter * adapter_stride + expert * expert_stride;
    return {static_cast<char*>(first.data) + elements * bytes_of(type), first.row_stride,
            first.column_stride};
  }
};

struct LoraParams {
  LoraFactor factors[kLoraParts];
  i32 width;
  Matrix shrunk;  // its rows are contiguous and aligned, and as long as their stride
  i32 adapter_count;
  // Read only if rows name their adapters.
  IndexVector adapters;     // by token
  const i32* token_of_row;  // null if the rows are the tokens

  MOIETY_INLINE i32 shrunk_columns() const { return static_cast<i32>(shrunk.row_stride); }

  // -1 for none.
  MOIETY_INLINE i32 adapter_of(const LoraSpec& spec, i32 row) const {
    if (!spec.by_row) return 0;
    const i64 adapter = adapters[token_of_row != nullptr ? token_of_row[row] : row];
    return adapter >= 0 && adapter < adapter_count ? static_cast<i32>(adapter) : -1;
  }

  // Where a factor's column lies along x, or along a GEMM's sums.
  MOIETY_INLINE i32 place_of(const LoraSpec& spec, int part, i32 column) const {
    if (!spec.split) return column;
    const GateRows rows = gate_rows(spec.layout, column, width);
    return part == 0 ? rows.gate : rows.up;
  }

  // The reverse; -1 if this part has no column there.
  MOIETY_INLINE i32 column_at(const LoraSpec& spec, int part, i32 place) const {
    if (!spec.split) return place < width ? place : -1;
    if (place >= 2 * width) return -1;
    const i32 column = gated_column(spec.layout, place, width);
    return place_of(spec, part, column) == place ? column : -1;
  }
};

// The two steps. A gradient writes its `factors`, with 0 for those that no row has.
enum class LoraProduct : u8 { shrink, gradient };

struct LoraStepParams {
  LoraParams lora;
  Matrix x;
  const i32* gather;  // null, or for each row that of x
  GroupSource offsets;
  i32 rows, groups;
  bool only_x_pending;  // of a shrink, as in GemmParams

  MOIETY_INLINE i32 row_of_x(i32 row) const { return gather != nullptr ? gather[row] : row; }
  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows}; }
  // Of one adapter's gradient. A factor that all experts share has one even if there are no experts.
  MOIETY_INLINE i32 most_matrices() const { return greater(groups, 1); }
};

}  // namespace moiety
