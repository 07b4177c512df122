// What the families share of a wgrad whose operands are in bands; see WgradSpec::in_bands. A stage is one
// band. The tensor cores sum it alone, and its scales then multiply those sums into the tile's.
#pragma once

#include "kernels/device/shared.cuh"
#include "kernels/ptx/async_copy.cuh"
#include "kernels/wgrad/task.cuh"

namespace moiety::wgrad {

constexpr int kSquareBytes = kFp8Block * kBandRows;

// An empty segment gets -1, a band of zeros.
MOIETY_DEVICE i32 first_band(const Arguments& args, const Segment& segment) {
  const plain_rows::Group group = args.banded[segment.group];
  return segment.rows > 0 ? group.bands_before + (segment.first_row - group.begin) / kBandRows : -1;
}

// A stage's, at an offset in shared memory.
class BandScales {
 public:
  explicit MOIETY_DEVICE BandScales(u32 offset) : offset_(offset) {}

  // Called by a whole warp, for a tile with `squares` of b. Those past the edge of out are 0.
  MOIETY_DEVICE void start_copying(const Arguments& args, const Task& task, i32 band, int squares) const {
    constexpr int kPerVector = kVectorBytes / sizeof(float);
    const int lane = lane_index();
    const i32 line = task.first_m + lane * kPerVector;
    const i32 square = task.first_n / kFp8Block + lane, all_squares = ceil_div(args.n, kFp8Block);
    const bool has_line = band >= 0 && line < args.m, has_square = band >= 0 && square < all_squares;
    const auto at = [](const InputScales& scales, bool exists, i64 index) {
      return static_cast<const float*>(scales.values.data) + (exists ? index : 0);
    };
    ptx::copy_vector(shared_at(offset_ + lane * kVectorBytes),
                     at(args.a_scales, has_line, i64{band} * args.m + line), !has_line);
    if (lane < squares) {
      ptx::copy_partial_word(shared_at(offset_ + (kFp8Block + lane) * sizeof(float)),
                             at(args.b_scales, has_square, i64{band} * all_squares + square),
                             has_square ? sizeof(float) : 0);
    }
  }

  // For a lane's two rows of sums, among the 16 from `first_m` on, and a square of b.
  MOIETY_DEVICE float2 of(int first_m, int square) const {
    const auto* const values = reinterpret_cast<const float*>(shared_memory + offset_);
    const float* const own = values + first_m + lane_index() / 4;
    return {own[0] * values[kFp8Block + square], own[8] * values[kFp8Block + square]};
  }

 private:
  u32 offset_;
};

}  // namespace moiety::wgrad
