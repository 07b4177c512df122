// Grouped rows to MXFP8. Each warp finds its own band.
//
// A block takes 128 columns of a band, which have one tile of scales whichever way their blocks run. A thread
// holds a patch of 8 by 8 values, and shares the peak of each of its lines: rows, or column-wise columns.
// After a barrier each thread makes two of the scales, and after another it rounds its patch. Where rows are
// not whole vectors, a thread instead takes blocks of 32 values by itself.
#include "configuration.h"  // generated: kSpec
#include "kernels/common/formats/mxfp8.h"
#include "kernels/common/numbers/convert.cuh"
#include "kernels/device/groups.cuh"
#include "kernels/device/shared.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::mxfp8 {

constexpr int kPerWord = kSpec.input == DType::fp32 ? 1 : 2;
constexpr int kRowWords = kPatch / kPerWord;

// A patch's row, in x's format.
struct alignas(kVectorBytes) Packed {
  u32 words[kRowWords];

  MOIETY_DEVICE float operator[](int i) const { return widened(words[i / kPerWord], i % kPerWord); }

  static MOIETY_DEVICE float widened(u32 word, int half) {
    if constexpr (kSpec.input == DType::fp32) return float_of(word);
    if constexpr (kSpec.input == DType::bf16) return float_of(half == 0 ? word << 16 : word & 0xffff0000U);
    return fp16_to_float(static_cast<u16>(word >> half * 16));
  }
};

// Of each element of a word. Magnitudes compare as integers, with NaN above all.
MOIETY_DEVICE u32 raised(u32 peak, u32 word) {
  return kPerWord == 1 ? greater(peak, word & ~kFloatSign) : __vmaxu2(peak, word & 0x7fff7fffU);
}

// As a float's bits.
MOIETY_DEVICE u32 peak_of_line(const Packed (&rows)[kPatch], int line) {
  u32 peak = 0;
  if constexpr (kSpec.columnwise) {
#pragma unroll
    for (const Packed& row : rows) peak = raised(peak, row.words[line / kPerWord]);
    return bits_of(Packed::widened(peak, line % kPerWord));
  } else {
#pragma unroll
    for (const u32 word : rows[line].words) peak = raised(peak, word);
    return bits_of(Packed::widened(kPerWord == 1 ? peak : greater(peak >> 16, peak & 0xffffU), 0));
  }
}

MOIETY_DEVICE u32 encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return ptx::pack_e4m3(low, high);
#else
  return encode(DType::e4m3, low) | encode(DType::e4m3, high) << 8;
#endif
}

// Scale `index` of a tile, in the order of the output.
struct Place {
  i32 line, block;

  static MOIETY_DEVICE Place of(u32 index) {
    const auto place = [](u32 line, u32 block) {
      return Place{static_cast<i32>(line), static_cast<i32>(block)};
    };
    if (kSpec.swizzled)
      return place(index / kVectorBytes + index % kVectorBytes / kTileBlocks * kRowsApart,
                   index % kTileBlocks);
    return kSpec.columnwise ? place(index % kTileRows, index / kTileRows)
                            : place(index / kTileBlocks, index % kTileBlocks);
  }

  MOIETY_DEVICE Block in(const Params& p, const Band& band, i32 tile) const {
    return kSpec.columnwise ? block_at(kSpec, p, band, block, tile * kTileRows + line)
                            : block_at(kSpec, p, band, line, tile * kTileBlocks + block);
  }
};

MOIETY_DEVICE void quantize_patches(const Params& p, const Band& band, i32 tile) {
  constexpr int kPatchesInBlock = kMicroBlock / kPatch;
  auto& [peaks, reciprocals] = *reinterpret_cast<Shared*>(shared_memory);

  const i32 down = threadIdx.x / kPatches, across = threadIdx.x % kPatches;
  const i32 row = band.first_row + down * kPatch, column = tile * kTileRows + across * kPatch;
  const i32 height = column < p.columns ? band.rows - down * kPatch : 0;
  const i32 first_line = (kSpec.columnwise ? across : down) * kPatch;
  const i32 along = kSpec.columnwise ? down : across;

  const char* from = p.x.address(kSpec.input, row, column);
  Packed rows[kPatch] = {};
#pragma unroll
  for (int i = 0; i < kPatch; ++i, from += p.x.row_stride * bytes_of(kSpec.input)) {
    if (i < height && band.group < p.groups) rows[i] = *reinterpret_cast<const Packed*>(from);
  }
#pragma unroll
  for (int line = 0; line < kPatch; ++line) peaks[along][first_line + line] = peak_of_line(rows, line);
  __syncthreads();

#pragma unroll
  for (u32 first = 0; first < kTileBytes; first += kThreads) {
    const Place place = Place::of(first + threadIdx.x);
    u32 peak = 0;
#pragma unroll
    for (int i = 0; i < kPatchesInBlock; ++i)
      peak = greater(peak, peaks[place.block * kPatchesInBlock + i][place.line]);
    const u32 code = microscale_for(DType::e4m3, peak);
    reciprocals[place.block][place.line] = reciprocal_of(code);
    if (u8* const scale = place.in(p, band, tile).scale; scale != nullptr) *scale = code;
  }
  __syncthreads();

  float factors[kPatch];
#pragma unroll
  for (int line = 0; line < kPatch; ++line)
    factors[line] = reciprocals[along / kPatchesInBlock][first_line + line];
  char* to = p.values.address(DType::e4m3, row, column);
#pragma unroll
  for (int i = 0; i < kPatch; ++i, to += p.values.row_stride) {
    const auto scaled = [&](int j) { return rows[i][j] * factors[kSpec.columnwise ? j : i]; };
    const auto word = [&](int j) {
      return encode_pair(scaled(j), scaled(j + 1)) | encode_pair(scaled(j + 2), scaled(j + 3)) << 16;
    };
    if (i < height) *reinterpret_cast<uint2*>(to) = {word(0), word(4)};
  }
}

MOIETY_DEVICE void quantize_blocks(const Params& p, const Band& band, i32 tile) {
#pragma unroll 1
  for (u32 task = threadIdx.x; task < kTileBytes; task += kThreads) {
    const Block block = block_of(kSpec, p, band, tile * kTileBytes + task);
    if (block.length > 0) {
      quantize(kSpec, p, block);
    } else if (block.scale != nullptr) {
      *block.scale = 0;
    }
  }
}

MOIETY_DEVICE bool has_vectors(const Matrix& matrix, DType type, u32 alignment) {
  return matrix.column_stride == 1 &&
         (reinterpret_cast<u64>(matrix.data) | matrix.row_stride * bytes_of(type)) % alignment == 0;
}

// Column-wise, one kernel serves every layout.
MOIETY_DEVICE bool takes_patches(const Params& p) {
  if (!kSpec.columnwise) return kSpec.vectorized;
  return p.columns % kPatch == 0 && has_vectors(p.x, kSpec.input, kVectorBytes) &&
         has_vectors(p.values, DType::e4m3, kPatch);
}

extern "C" __global__ void __launch_bounds__(kThreads) moiety_mxfp8(const __grid_constant__ Params p) {
  const auto tiles = static_cast<u32>(band_bytes(kSpec, p.columns) / kTileBytes);
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const Band band = find_band(p.grouping(), static_cast<i32>(blockIdx.x / tiles));
  const auto tile = static_cast<i32>(blockIdx.x % tiles);
  takes_patches(p) ? quantize_patches(p, band, tile) : quantize_blocks(p, band, tile);
}

}  // namespace moiety::mxfp8
