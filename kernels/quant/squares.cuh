// How a block quantizes one square; see common/formats/squares.h.
//
// Half a warp lies across a square, and each thread holds a patch of 8 by 8 values. So the peaks of rows take
// only shuffles, and those of columns take one barrier. A thread turns its patch of codes in registers, and
// after a second barrier trades it for the one across the diagonal. Both images are then stored in whole
// lines.
#pragma once

#include "configuration.h"  // generated: kSpec, whose `input` the values are
#include "kernels/common/formats/mxfp8.h"
#include "kernels/common/formats/squares.h"
#include "kernels/common/numbers/convert.cuh"
#include "kernels/device/fp8.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::squares {

constexpr DType kValues = kSpec.input;
constexpr int kPairs = kPatch / 2;
constexpr int kMicroPatches = scale_layout::kMicroBlock / kPatch;
constexpr int kWarpPatches = kWarpSize / kPatches;  // one above the other

// Of a patch.
struct Codes {
  uint2 lines[kPatch];

  // Each quarter of 4 by 4 takes two rounds: first its bytes are zipped, and then their pairs.
  MOIETY_DEVICE Codes turned() const {
    u32 words[2][kPatch];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int down = quarter / 2, across = quarter % 2;
      const auto word = [&](int i) { return across == 0 ? lines[4 * down + i].x : lines[4 * down + i].y; };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 zip = i < 2 ? 0x5140 : 0x7362;
        words[down][4 * across + i] =
            ptx::permute_bytes(ptx::permute_bytes(word(0), word(1), zip),
                               ptx::permute_bytes(word(2), word(3), zip), i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
    Codes result;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) result.lines[i] = {words[0][i], words[1][i]};
    return result;
  }
};

MOIETY_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// No peak is NaN. A NaN's own code keeps it.
MOIETY_DEVICE u32 raised(u32 peaks, u32 magnitudes) { return ptx::max_pair<kValues>(peaks, magnitudes); }

// Eight values in x's format: a row of a patch, or the peaks of its lines.
struct alignas(kVectorBytes) Eight {
  u32 pairs[kPairs];

  MOIETY_DEVICE float operator[](int i) const {
    const u32 pair = pairs[i / 2];
    if constexpr (kValues == DType::bf16) return float_of(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
    return fp16_to_float(static_cast<u16>(pair >> i % 2 * 16));
  }

  MOIETY_DEVICE u32 magnitudes(int pair) const { return pairs[pair] & 0x7fff7fffU; }

  // Each becomes the greatest among the lanes that differ in the bits from `first` up to `end`.
  MOIETY_DEVICE void share_peaks(int first, int end) {
#pragma unroll
    for (int distance = first; distance < end; distance *= 2) {
#pragma unroll
      for (u32& pair : pairs) pair = raised(pair, __shfl_xor_sync(kAllLanes, pair, distance));
    }
  }
};

// Where a patch goes in an image. Its lines are all inside the image or all outside, unless they are grouped
// rows.
struct Place {
  i32 matrix;
  i32 line, lines;   // its first, and the image's
  i32 along, depth;  // where it starts in those lines, and their length

  // Units are whole, with zeros past the depth. The codes leave L2 first, and so evict no gathered rows.
  template <bool kInUnits, bool kAreGroupedRows>
  MOIETY_DEVICE void store(const Image& image, const Codes& codes) const {
    if (line >= lines || (!kInUnits && along >= depth)) return;
    const Matrix all = image.codes.stacked(DType::uint8, matrix);
    char* to =
        kInUnits ? packed::byte_at(kMicroUnit, all, line, along) : all.address(DType::uint8, line, 0) + along;
#pragma unroll
    for (int i = 0; i < kPatch; ++i, to += kInUnits ? packed::kDepth : all.row_stride) {
      if (!kAreGroupedRows || line + i < lines) __stcs(reinterpret_cast<uint2*>(to), codes.lines[i]);
    }
  }
};

// The scales of a patch's lines.
template <Scaling kScaling>
class Scales {
 public:
  explicit MOIETY_DEVICE Scales(const Eight& peaks) {
    if constexpr (kScaling == Scaling::square) {
      const u32 halves =
          raised(raised(peaks.pairs[0], peaks.pairs[1]), raised(peaks.pairs[2], peaks.pairs[3]));
      const Eight two{halves};
      scales_[0] = bits_of(fp8::scale_for<kPatches>(fmaxf(two[0], two[1])));
    } else {
#pragma unroll
      for (int i = 0; i < kPatch; ++i)
        scales_[i] =
            kIsMicro ? microscale_for(DType::e4m3, bits_of(peaks[i])) : bits_of(fp8::scale_for<1>(peaks[i]));
    }
  }

  // What the values of a line are multiplied by.
  MOIETY_DEVICE float factor(int line) const {
    const u32 scale = scales_[line % kCount];
    return kIsMicro ? reciprocal_of(scale) : ptx::reciprocal(float_of(scale));
  }

  // The first patch under each scale stores it.
  MOIETY_DEVICE void store(const Image& image, const Place& at) const {
    const bool is_first = at.along % (kIsMicro ? scale_layout::kMicroBlock : kSide) == 0 &&
                          (kCount > 1 || at.line % kSide == 0);
    if (!is_first || at.line >= at.lines) return;
    if constexpr (kIsMicro) {
      constexpr packed::Unit kUnit = kMicroUnit;
      char* const to =
          packed::unit_at(image.codes.stacked(DType::uint8, at.matrix), at.line, at.along) + kUnit.scales();
#pragma unroll
      for (int i = 0; i < kPatch; ++i)
        to[kUnit.index_of(i, at.along % kSide / kUnit.form.group)] = static_cast<char>(scales_[i]);
    } else {
      const Matrix all = image.scales.stacked(DType::fp32, at.matrix);
      auto* to = reinterpret_cast<u32*>(all.address(DType::fp32, kCount > 1 ? at.line : at.line / kSide, 0)) +
                 at.along / kSide;
#pragma unroll
      for (int i = 0; i < kCount; ++i, to += all.row_stride) {
        if (at.line + i < at.lines) *to = scales_[i];
      }
    }
  }

  // Those of one of a band's blocks of 32 rows, from `column` on; see Spec::turns_codes.
  MOIETY_DEVICE void store_swizzled(const Params& p, const Band& band, int block, i32 column) const {
    const mxfp8::Params all{.scales = static_cast<u8*>(p.turned.scales.first.data), .columns = p.columns};
#pragma unroll
    for (int i = 0; i < kPatch; ++i)
      *mxfp8::block_at({.columnwise = true, .swizzled = true}, all, band, block, column + i).scale =
          scales_[i];
  }

 private:
  static constexpr bool kIsMicro = kScaling == Scaling::micro;
  static constexpr int kCount = kScaling == Scaling::square ? 1 : kPatch;

  u32 scales_[kCount];  // the bits of a float32, or of an e8m0
};

// A thread's part of one square.
template <Spec kImages>
class Patch {
 public:
  // Its rows are 0 until they are set, and those outside the band or past the last column must stay so.
  MOIETY_DEVICE Patch(const Params& p, i32 matrix, const Band& band, i32 first_column)
      : place_{matrix, band.first_row + down() * kPatch, band.first_row + band.rows,
               first_column + across() * kPatch, p.columns} {}

  MOIETY_DEVICE Eight& operator[](int row) { return rows_[row]; }

  MOIETY_DEVICE void load(const Params& p, const Matrix& x) {
    const i32 height = place_.along < place_.depth ? place_.lines - place_.line : 0;
    const auto has = [&](int row) { return (kImages.grouped ? row : 0) < height; };
    const i64 pitch = x.row_stride * bytes_of(kImages.input);
    const char* const start = static_cast<const char*>(x.data) + i64{place_.along} * bytes_of(kImages.input);
    i32 sources[kPatch];
#pragma unroll
    for (int i = 0; i < kPatch; ++i)
      sources[i] =
          kImages.grouped && p.gather != nullptr && has(i) ? p.gather[place_.line + i] : place_.line + i;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      if (has(i)) rows_[i] = *reinterpret_cast<const Eight*>(start + static_cast<u32>(sources[i]) * pitch);
    }
  }

  // Called by the whole block. In this order, two images fit in the registers.
  MOIETY_DEVICE void store(const Params& p, const Band& band) const {
    constexpr bool kPostsPeaks = kImages.straight == Scaling::square || kImages.turned != Scaling::absent;
    if constexpr (kImages.straight == Scaling::micro) store_by_rows<Scaling::micro>(p);
    if constexpr (kPostsPeaks) post_peaks_of_columns();
    if constexpr (kImages.straight == Scaling::square || kImages.turned == Scaling::square)
      store_by_square(p, band);
    if constexpr (kImages.turned == Scaling::line || kImages.turned == Scaling::micro)
      store_by_columns<kImages.turned>(p, band);
    if constexpr (kImages.straight == Scaling::line) store_by_rows<Scaling::line>(p);
    if constexpr (kPostsPeaks && !kImages.turns_codes()) __syncthreads();  // before the next peaks are posted
  }

 private:
  // It ends with a barrier, after which `peaks_of_columns` can read them.
  MOIETY_DEVICE void post_peaks_of_columns() const {
    Eight peaks{};
#pragma unroll
    for (int i = 0; i < kPatch * kPairs; ++i)
      peaks.pairs[i % kPairs] = raised(peaks.pairs[i % kPairs], rows_[i / kPairs].magnitudes(i % kPairs));
    peaks.share_peaks(kPatches, kWarpSize);
    if (down() % kWarpPatches == 0) posted_by(down() / kWarpPatches) = peaks;
    __syncthreads();
  }

  // With a scale for the square, both images have the same codes.
  MOIETY_DEVICE void store_by_square(const Params& p, const Band& band) const {
    const Scales<Scaling::square> scales(peaks_of_columns<Scaling::square>());
    [[maybe_unused]] const Codes codes =
        encoded([&](int /*row*/, int /*column*/) { return scales.factor(0); });
    if constexpr (kImages.straight == Scaling::square) {
      scales.store(p.straight, place_);
      place_.store<false, kImages.grouped>(p.straight, codes);
    }
    if constexpr (kImages.turned == Scaling::square) {
      scales.store(p.turned, turned_place(p, band, down(), across()));
      turn<false>(p, band, codes);
    }
  }

  template <Scaling kScaling>
  MOIETY_DEVICE void store_by_rows(const Params& p) const {
    const Scales<kScaling> scales(peaks_of_rows<kScaling>());
    scales.store(p.straight, place_);
    place_.store<kScaling == Scaling::micro, kImages.grouped>(
        p.straight, encoded([&](int row, int /*column*/) { return scales.factor(row); }));
  }

  template <Scaling kScaling>
  MOIETY_DEVICE void store_by_columns(const Params& p, const Band& band) const {
    const Scales<kScaling> scales(peaks_of_columns<kScaling>());
    const auto factor = [&](int /*row*/, int column) { return scales.factor(column); };
    if constexpr (kImages.turns_codes()) {
      scales.store(p.turned, turned_place(p, band, down(), across()));
      turn<kScaling == Scaling::micro>(p, band, encoded(factor));
    } else {
      if (down() % kMicroPatches == 0) scales.store_swizzled(p, band, down() / kMicroPatches, place_.along);
      place_.store<false, true>(p.turned, encoded(factor));
    }
  }

  MOIETY_DEVICE int down() const { return thread_ / kPatches; }
  MOIETY_DEVICE int across() const { return thread_ % kPatches; }
  MOIETY_DEVICE Eight& posted_by(int warp) const {
    return reinterpret_cast<Eight&>(shared().peaks[warp][across()]);
  }

  template <Scaling kScaling>
  MOIETY_DEVICE Eight peaks_of_rows() const {
    u32 halves[kPatch] = {};
#pragma unroll
    for (int i = 0; i < kPatch * kPairs; ++i)
      halves[i / kPairs] = raised(halves[i / kPairs], rows_[i / kPairs].magnitudes(i % kPairs));
    Eight peaks;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      peaks.pairs[i] = raised(ptx::permute_bytes(halves[2 * i], halves[2 * i + 1], 0x5410),
                              ptx::permute_bytes(halves[2 * i], halves[2 * i + 1], 0x7632));
    }
    peaks.share_peaks(1, kScaling == Scaling::micro ? kMicroPatches : kPatches);
    return peaks;
  }

  template <Scaling kScaling>
  MOIETY_DEVICE Eight peaks_of_columns() const {
    constexpr int kWarps = (kScaling == Scaling::micro ? kMicroPatches : kPatches) / kWarpPatches;
    const int first = kWarps * kWarpSize < kThreads ? down() / kWarpPatches / kWarps * kWarps : 0;
    Eight peaks = posted_by(first);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const Eight posted = posted_by(first + warp);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) peaks.pairs[i] = raised(peaks.pairs[i], posted.pairs[i]);
    }
    return peaks;
  }

  template <class Factor>
  MOIETY_DEVICE Codes encoded(const Factor& factor) const {
    Codes codes;
#pragma unroll
    for (int row = 0; row < kPatch; ++row) {
      const auto scaled = [&](int column) { return rows_[row][column] * factor(row, column); };
      const auto pair = [&](int column) -> u32 { return ptx::pack_e4m3(scaled(column), scaled(column + 1)); };
      codes.lines[row] = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }
    return codes;
  }

  // Stores the turned image of `codes`. The xor spreads half a warp over all banks, both ways.
  template <bool kInUnits>
  MOIETY_DEVICE void turn(const Params& p, const Band& band, Codes codes) const {
    auto& lines = reinterpret_cast<uint2(&)[kPatch][kPatches][kPatches]>(shared().lines);
    codes = codes.turned();
#pragma unroll
    for (int i = 0; i < kPatch; ++i) lines[i][across()][across() ^ down()] = codes.lines[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPatch; ++i) codes.lines[i] = lines[i][down()][across() ^ down()];
    turned_place(p, band, across(), down()).template store<kInUnits, false>(p.turned, codes);
  }

  // Of the patch that lies so many down and across in this square.
  MOIETY_DEVICE Place turned_place(const Params& p, const Band& band, int patches_down,
                                   int patches_across) const {
    const i32 line = place_.along + (patches_across - across()) * kPatch, along = patches_down * kPatch;
    if constexpr (kImages.grouped) return {band.number, line, p.columns, along, kSide};
    return {place_.matrix, line, p.columns, band.first_row + along, p.rows};
  }

  int thread_ = ptx::fresh_thread_index();
  Place place_;  // in a straight image
  Eight rows_[kPatch] = {};
};

}  // namespace moiety::squares
