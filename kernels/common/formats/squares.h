// Quantizing the operands of FP8 training, a square of 128 by 128 at a time. FP8 MMA wants the depth of its
// sums to be contiguous, and the forward pass, dx and the wgrad each sum along another axis. So one reading
// of x can give two images: a straight one, whose lines are the rows of x, and a turned one of its columns.
#pragma once

#include "kernels/common/formats/weight_form.h"
#include "kernels/common/views/band.h"

namespace moiety::squares {

constexpr i32 kSide = kFp8Block;
static_assert(kSide == kBandRows);

// Which codes of an image share a scale.
enum class Scaling : u8 {
  absent,  // there is no such image
  line,    // a float32 for 128 of a line
  square,  // a float32 for those of 128 lines
  micro,   // MXFP8: an e8m0 for 32 of a line
};

// MXFP8 weights are packed in these.
constexpr packed::Unit kMicroUnit{
    DType::e4m3, {.arrangement = Arrangement::packed, .scales = DType::e8m0, .group = 32, .in_order = true}};

struct Spec {
  DType input;   // bfloat16 or float16
  bool grouped;  // x is one matrix of grouped rows. Otherwise it is weights
  Scaling straight, turned;

  // tcgen05 turns MXFP8 rows by itself. So they stay rows, with the column-wise, swizzled scales of mxfp8.h.
  MOIETY_INLINE constexpr bool turns_codes() const {
    return turned != Scaling::absent && !(grouped && turned == Scaling::micro);
  }
  bool operator==(const Spec&) const = default;
};

// Both are indexed by line first. An image of weights has a matrix for each expert. The turned image of
// grouped rows has one for each band, whose lines are filled up to 128 with zeros.
struct Image {
  Experts codes, scales;
};

// The rows of x are Storage::row_major. They are a multiple of 16 long, and so are the columns of weights.
struct Params {
  Experts x;
  const i32* gather;    // if not null, row r is the row `gather[r]` of x
  GroupSource offsets;  // rows past the last are neither read nor written
  i32 groups, rows, columns;
  Image straight, turned;
};

// A block takes a strip of one band: two squares, side by side. A thread holds a patch of each.
constexpr int kStripSquares = 2;
constexpr int kPatch = 8;
constexpr int kPatches = kSide / kPatch;  // each way
constexpr int kThreads = kPatches * kPatches;

// Bands come first. So the blocks that run together gather from one strip of x, which stays in L2.
struct Tasks {
  u32 bands, strips, matrices;

  static MOIETY_INLINE constexpr Tasks of(const Spec& spec, i32 groups, i32 rows, i32 columns) {
    return {static_cast<u32>(spec.grouped ? most_bands(rows, groups) : ceil_div(rows, kSide)),
            ceil_div<u32>(columns, kStripSquares * kSide), static_cast<u32>(spec.grouped ? 1 : groups)};
  }
  MOIETY_INLINE constexpr u32 count() const { return bands * strips * matrices; }
};

struct alignas(kVectorBytes) Shared {
  u32 peaks[kThreads / kWarpSize][kPatches][kPatch / 2];  // of each warp's columns, in pairs
  u64 lines[kPatch][kPatches][kPatches];                  // of the turned patches
};

}  // namespace moiety::squares
