// How the weights are cut up. A unit is a strip of output columns that one block finishes: of one group in
// the up GEMM, and summed over all groups in the down GEMM. A piece is one stage's worth of a unit.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/common/tiling.h"
#include "kernels/moe/small_batch/table.cuh"

namespace moiety::small_batch {

constexpr bool kUp = kSpec.gather;
constexpr bool kGated = is_gated(kSpec.activation);
// When gated, the upper half of a stage's rows are gates and the lower half their ups.
constexpr int kStripColumns = kGated ? kRows / 2 : kRows;

struct Piece {
  u32 strip, group;
  i32 first_k;
};

// A block's pieces: along K first, and then in the order of their units.
class Work {
 public:
  MOIETY_DEVICE Work(const GemmParams& p, u32 groups)
      : depth_(p.k),
        columns_(p.columns),
        strips_(ceil_div(p.columns, kStripColumns)),
        groups_(greater(groups, 1U)) {
    // The down GEMM has too few strips to deal evenly, so they are narrowed until each block has as many.
    if constexpr (!kUp) strips_ = round_up(strips_, gridDim.x);
    const u32 units = kUp ? strips_ * groups : strips_;
    const u32 share = ceil_div(units, gridDim.x);
    first_unit_ = lesser(blockIdx.x * share, units);
    pieces_ = lesser(share, units - first_unit_) * steps() * (kUp ? 1 : groups_);
  }

  MOIETY_DEVICE u32 pieces() const { return pieces_; }

  MOIETY_DEVICE Piece piece(u32 index) const {
    const u32 pass = index / steps();
    const auto first_k = static_cast<i32>(index % steps() * kDepth);
    if constexpr (kUp) return {(first_unit_ + pass) % strips_, (first_unit_ + pass) / strips_, first_k};
    return {first_unit_ + pass / groups_, pass % groups_, first_k};
  }

  // Like `piece(index + 1)`, with no division.
  MOIETY_DEVICE Piece after(Piece piece) const {
    const auto [strip, group, first_k] = piece;
    if (first_k + kDepth < depth_) return {strip, group, first_k + kDepth};
    if constexpr (kUp) return strip + 1 < strips_ ? Piece{strip + 1, group} : Piece{0, group + 1};
    return group + 1 < groups_ ? Piece{strip, group + 1} : Piece{strip + 1, 0};
  }

  static MOIETY_DEVICE bool starts_unit(Piece piece) {
    return piece.first_k == 0 && (kUp || piece.group == 0);
  }

  MOIETY_DEVICE Run columns_of(Piece piece) const {
    if constexpr (!kUp && kSpec.form.is_packed()) {
      // Strips are whole units. The wider ones come first, and are dealt to the blocks in turn.
      const u32 index = (piece.strip - first_unit_) * gridDim.x + blockIdx.x;
      const Run units = Run::of(ceil_div<u32>(columns_, packed::kRows), strips_, index);
      const u32 first = lesser(units.first * packed::kRows, columns_);
      return {first, lesser(units.length * packed::kRows, columns_ - first)};
    }
    if constexpr (!kUp) return Run::of(columns_, strips_, piece.strip);
    const u32 first = piece.strip * kStripColumns;
    return {first, kGated ? kStripColumns : lesser<u32>(columns_ - first, kStripColumns)};
  }

 private:
  MOIETY_DEVICE u32 steps() const { return ceil_div<u32>(depth_, kDepth); }

  i32 depth_;
  u32 columns_, strips_, groups_;
  u32 first_unit_, pieces_;
};

}  // namespace moiety::small_batch
