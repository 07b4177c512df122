// A gradient's epilogue reads twice as many bytes as its tile has sums, and has no registers to fetch them
// ahead. So the tile's preactivation follows its last step of K through the ring, a few slices to a stage.
#pragma once

#include "kernels/gemm/gates_and_ups.cuh"
#include "kernels/gemm/wgmma/pipeline.cuh"
#include "kernels/ptx/tma.cuh"

namespace moiety::wgmma {

// A slice is a box of gates and one of ups. In a layout that mixes them, its boxes lie side by side.
class GradientStages {
 public:
  static constexpr int kBoxRowBytes = kTactic.weight_rows() * kElementBytes;
  static constexpr int kBoxBytes = kRawSliceRows * kBoxRowBytes;
  static constexpr int kSliceBytes = Preactivation::kVectors * kBoxBytes;
  static constexpr int kRows = kShared.stage_bytes / kSliceBytes * kRawSliceRows;
  static_assert(kRows > 0 || !kTactic.feeds_gradient);

  // The blocks of a pair must visit the same stages.
  static MOIETY_DEVICE int rows_of(const Tile& tile) {
    return !kTactic.feeds_gradient ? 0 : kPaired ? kTactic.max_tokens : tile.rows;
  }

  // In a slice's first row: where the two vectors for a column of the tile lie.
  static MOIETY_DEVICE GateRows offsets_of(i32 first_column, int place, i32 columns) {
    if (kInHalves) return {place * kElementBytes, kBoxBytes + place * kElementBytes};
    const auto offset_of = [&](i32 column) {
      const int bytes = (column - Preactivation::kVectors * first_column) * kElementBytes;
      return bytes / kBoxRowBytes * kBoxBytes + bytes % kBoxRowBytes;
    };
    const GateRows starts =
        Preactivation::starts(lesser(first_column + place, columns - kVectorLength), columns);
    return {offset_of(starts.gate), offset_of(starts.up)};
  }

  // By the warp that loads the weights. Rows and columns outside the tile feed only what is never stored.
  static MOIETY_DEVICE void load(const Arguments& args, const Tile& tile, Stage& stage) {
    const GateRows starts = Preactivation::starts(tile.first_column, args.params.columns);
    const i32 second = kInHalves ? starts.up : starts.gate + kTactic.weight_rows();
#pragma unroll 1
    for (int first = 0; first < rows_of(tile); first += kRows, stage.advance()) {
      stage.wait_until_empty();
      if (!ptx::elect_one()) continue;
      const int slices = ceil_div(lesser(greater(tile.rows - first, 0), int{kRows}), kRawSliceRows);
      stage.full().arrive_and_expect(slices * kSliceBytes);
#pragma unroll 1
      for (int slice = 0; slice < slices; ++slice) {
        const u32 to = stage.weights() + slice * kSliceBytes;
        const i32 row = tile.first_row + first + slice * kRawSliceRows;
        ptx::load_box(to, args.out, {starts.gate, row}, stage.full());
        if (Preactivation::kGated) ptx::load_box(to + kBoxBytes, args.out, {second, row}, stage.full());
      }
    }
  }

  // By the other loaders, which have nothing to add. They arrive as they do at any stage.
  static MOIETY_DEVICE void pass(const Tile& tile, Stage& stage, bool once_a_warp = false) {
#pragma unroll 1
    for (int first = 0; first < rows_of(tile); first += kRows, stage.advance()) {
      stage.wait_until_empty();
      if (!once_a_warp || ptx::elect_one()) stage.full().arrive();
    }
  }

 private:
  static constexpr bool kInHalves = Preactivation::kLayout <= GateLayout::up_gate || !Preactivation::kGated;
};

}  // namespace moiety::wgmma
