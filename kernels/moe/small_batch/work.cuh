// How the weights are cut up. A unit is a strip of output columns that one block finishes: of one group in
// the up GEMM, and summed over all groups in the down GEMM. A piece is one stage's worth of a unit.
#pragma once

#include "configuration.h"  // generated: kSpec
#include "kernels/common/tiles/tiling.h"
#include "kernels/moe/small_batch/table.cuh"

namespace moiety::small_batch {

constexpr bool kUp = kSpec.gather;
constexpr bool kGated = is_gated(kSpec.activation);
// When gated, the upper half of a stage's rows are gates and the lower half their ups.
constexpr int kStripColumns = kGated ? kRows / 2 : kRows;

enum class Ends : u8 { nothing, group, unit };

struct Piece {
  i32 first_k, first_column;
  u8 columns, group;
  u8 tokens;  // a bit for each that the group has; see Load
  Ends ends;

  MOIETY_DEVICE bool starts_unit() const { return first_k == 0 && (kUp || group == 0); }
  // With no group at all the down GEMM still writes its output. It reads the first expert, for no token.
  MOIETY_DEVICE i32 expert() const { return greater<i32>(table().expert_of_group[group], 0); }
};

// A block's pieces: along K first, and then in the order of their units.
class Work {
 public:
  MOIETY_DEVICE Work(const GemmParams& p, u32 groups)
      : steps_(ceil_div<u32>(p.k, kDepth)),
        columns_(p.columns),
        strips_(ceil_div(p.columns, kStripColumns)),
        groups_(greater(groups, 1U)) {
    // The down GEMM has too few strips to deal evenly, so they are narrowed until each block has as many.
    if constexpr (!kUp) strips_ = round_up(strips_, gridDim.x);
    const u32 units = kUp ? strips_ * groups : strips_;
    const u32 share = ceil_div(units, gridDim.x);
    first_unit_ = lesser(blockIdx.x * share, units);
    pieces_ = lesser(share, units - first_unit_) * steps_ * (kUp ? 1 : groups_);
  }

  MOIETY_DEVICE u32 pieces() const { return pieces_; }

  // Past the last it means nothing.
  MOIETY_DEVICE Piece piece(u32 index) const {
    const u32 pass = index / steps_, step = index % steps_;
    const u32 strip = kUp ? (first_unit_ + pass) % strips_ : first_unit_ + pass / groups_;
    const u32 group = kUp ? (first_unit_ + pass) / strips_ : pass % groups_;
    const Run columns = columns_of(strip);
    return {.first_k = static_cast<i32>(step * kDepth),
            .first_column = static_cast<i32>(columns.first),
            .columns = static_cast<u8>(columns.length),
            .group = static_cast<u8>(group),
            .ends = step + 1 < steps_             ? Ends::nothing
                    : kUp || group + 1 == groups_ ? Ends::unit
                                                  : Ends::group};
  }

 private:
  MOIETY_DEVICE Run columns_of(u32 strip) const {
    if constexpr (!kUp && kSpec.form.is_packed()) {
      // Strips are whole units. The wider ones come first, and are dealt to the blocks in turn.
      const u32 index = (strip - first_unit_) * gridDim.x + blockIdx.x;
      const Run units = Run::of(ceil_div<u32>(columns_, packed::kRows), strips_, index);
      const u32 first = lesser(units.first * packed::kRows, columns_);
      return {first, lesser(units.length * packed::kRows, columns_ - first)};
    }
    if constexpr (!kUp) return Run::of(columns_, strips_, strip);
    const u32 first = strip * kStripColumns;
    return {first, kGated ? kStripColumns : lesser<u32>(columns_ - first, kStripColumns)};
  }

  u32 steps_, columns_, strips_, groups_;
  u32 first_unit_, pieces_;
};

// What is left of a warp's run, once it has done some pieces. Lane i has the ith of those left.
struct Remainder {
  u32 groups, length;
  Piece piece;

  static MOIETY_DEVICE Remainder of(const GemmParams& p, u32 groups, u32 done) {
    const Work work(p, groups);
    const Run run = Run::of(work.pieces(), blockDim.x / kWarpSize, warp_index());
    return {groups, run.length - done, work.piece(run.first + done + own_lane())};
  }
};

}  // namespace moiety::small_batch
