// Swizzles or unswizzles the scales of a whole group of tensors.
//
// Every block finds for itself where each tensor ends, so there is no workspace and no block waits for
// another. It then takes an equal run of all the tiles. A warp moves a piece of four tiles' worth of one
// tensor at a time, and issues all of its loads before any store.
#include "configuration.h"  // generated: kSpec
#include "kernels/common/formats/swizzle.h"
#include "kernels/common/tiles/tiling.h"
#include "kernels/device/shared.cuh"
#include "kernels/device/warp.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::swizzle {

constexpr u32 kPieceTiles = 4;

// In bytes. They stop growing once they are past any buffer.
struct Ends {
  u32 plain, swizzled;
};

struct Shared {
  Ends of_warp[kWarps];
  Ends of_group[kMaxExperts];  // only the call's own groups are there
};
static_assert(sizeof(Shared) == shared_bytes(kMaxExperts));

MOIETY_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

MOIETY_DEVICE Shape shape_of_group(const Arguments& args, u32 group) {
  const Params& p = args.params;
  if (!p.shapes_on_host) return shape_of(kSpec, p, p.shapes(group, 0), p.shapes(group, 1));
  const auto& [rows, columns] = args.listed[args.uniform ? 0 : group];
  return shape_of(kSpec, p, rows, columns);
}

MOIETY_DEVICE u32 saturated(u64 bytes) { return lesser<u64>(bytes, u64{kMaxExtent} + 1); }
MOIETY_DEVICE Ends operator+(Ends a, Ends b) {
  return {saturated(u64{a.plain} + b.plain), saturated(u64{a.swizzled} + b.swizzled)};
}
MOIETY_DEVICE Ends end_before(u32 group) { return group == 0 ? Ends{} : shared().of_group[group - 1]; }

// A thread takes a run of groups.
MOIETY_DEVICE void find_ends(const Arguments& args) {
  auto& [of_warp, ends] = shared();
  const Run own = Run::of(args.params.groups, kThreads, threadIdx.x);
  Ends sum{};
  for (u32 group = own.first; group < own.first + own.length; ++group) {
    const Shape shape = shape_of_group(args, group);
    ends[group] = sum =
        sum + Ends{saturated(plain_bytes_of(kSpec, args.params, shape)), saturated(shape.padded_bytes())};
  }
  Ends before{saturated(running_sum(u64{sum.plain}) - sum.plain),
              saturated(running_sum(u64{sum.swizzled}) - sum.swizzled)};
  const int warp = warp_index();
  if (lane_index() == kWarpSize - 1) of_warp[warp] = before + sum;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) before = before + of_warp[earlier];
  for (u32 group = own.first; group < own.first + own.length; ++group) ends[group] = before + ends[group];
  __syncthreads();
}

// How many groups end within both limits.
MOIETY_DEVICE u32 groups_within(u32 groups, Ends limits) {
  u32 count = 0;
  while (count < groups) {
    const u32 middle = (count + groups) / 2;
    const Ends end = shared().of_group[middle];
    if (end.plain <= limits.plain && end.swizzled <= limits.swizzled) {
      count = middle + 1;
    } else {
      groups = middle;
    }
  }
  return count;
}

// Row-wise, a word of the plain side at a time.
MOIETY_DEVICE void move_words(bool compact, const Group& group, u32 first_tile, u32 tiles) {
  Corner corners[kPieceTiles];
  Quad quads[kPieceTiles];
#pragma unroll
  for (u32 i = 0; i < kPieceTiles; ++i) {
    corners[i] = corner_of(kSpec, group.shape, (first_tile + i) * kWarpSize + lane_index());
    quads[i] = i < tiles ? read_quad(kSpec, group, corners[i]) : Quad{};
  }
#pragma unroll
  for (u32 i = 0; i < kPieceTiles; ++i) {
    if (i < tiles) write_quad(kSpec, compact, group, corners[i], quads[i]);
  }
}

MOIETY_DEVICE bool rows_are_vectors(const Group& group) {
  return (reinterpret_cast<u64>(group.plain) | group.shape.padded_blocks()) % kVectorBytes == 0;
}

// Row-wise. Four vectors of the plain side hold the words of four quads, transposed. A warp reads whole cache
// lines, and writes halves of them.
MOIETY_DEVICE void move_vectors(bool compact, const Group& group, u32 first_tile) {
  const Shape shape = group.shape;
  const auto [row, block] = corner_of(shape, first_tile / kPieceTiles * kWarpSize + lane_index(),
                                      kSpec.inverse ? 8 : 4, kVectorBytes);
  auto* const plain = reinterpret_cast<Quad*>(group.plain + shape.plain_index(row, block, false));
  auto* const swizzled = reinterpret_cast<Quad*>(group.quad_at({row, block}));
  const auto plain_at = [&](i32 i) {
    return plain + i64{i * kRowsApart / kVectorBytes} * shape.padded_blocks();
  };
  const auto swizzled_at = [&](i32 i) { return swizzled + i * kTileBytes / kVectorBytes; };
  const auto has_row = [&, row = row](i32 i) { return row + i * kRowsApart < shape.rows; };

  Quad from[4] = {};
#pragma unroll
  for (i32 i = 0; i < 4; ++i) {
    if (kSpec.inverse || has_row(i)) from[i] = *(kSpec.inverse ? swizzled_at(i) : plain_at(i));
  }
#pragma unroll
  for (i32 i = 0; i < 4; ++i) {
    Quad to;
#pragma unroll
    for (i32 j = 0; j < 4; ++j) {
      const i32 down = kSpec.inverse ? i : j, along = kSpec.inverse ? j : i;
      to.rows[j] = from[j].rows[i] & mask_of(shape, row + down * kRowsApart, block + along * kTileBlocks);
    }
    if (!kSpec.inverse || !compact || has_row(i)) *(kSpec.inverse ? plain_at(i) : swizzled_at(i)) = to;
  }
}

// Byte i of word j becomes byte j of word i.
MOIETY_DEVICE Quad transposed_in_lane(Quad quad) {
  const auto& [a, b, c, d] = quad.rows;
  const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

// Among four adjacent lanes, word i of lane j becomes word j of lane i.
MOIETY_DEVICE Quad transposed_across_lanes(Quad quad) {
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    const bool upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      const u32 low = quad.rows[i], high = quad.rows[i + distance];
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      quad.rows[i] = upper ? received : low;
      quad.rows[i + distance] = upper ? high : received;
    }
  }
  return quad;
}

// Column-wise, a tile is four lines of 128 bytes on the plain side, and a lane takes a word of each. Tiles
// are taken along those lines, so that both sides are touched in runs of 512 bytes.
MOIETY_DEVICE void move_columns(bool compact, const Group& group, u32 first_tile, u32 tiles) {
  const Shape shape = group.shape;
  const u32 pitch = shape.padded_rows(), lane = lane_index();
  Corner corners[kPieceTiles] = {{static_cast<i32>(first_tile * kTileRows % pitch),
                                  static_cast<i32>(first_tile * kTileRows / pitch * kTileBlocks)}};
#pragma unroll
  for (u32 i = 1; i < kPieceTiles; ++i) {
    const auto [row, block] = corners[i - 1];
    corners[i] =
        row + kTileRows < shape.rows ? Corner{row + kTileRows, block} : Corner{0, block + kTileBlocks};
  }
  // Offsets fit in 32 bits, and 64-bit arithmetic would take longer than the memory does.
  const auto word_at = [&](u32 i, u32 line) {
    const u32 row = corners[i].row + lane % 4 * kRowsApart + lane / 4 * 4;
    return reinterpret_cast<u32*>(group.plain + ((corners[i].block + line) * pitch + row));
  };
  const auto quad_at = [&](u32 i) {
    const u32 tile = corners[i].row * shape.padded_blocks() + corners[i].block * kTileRows;
    return reinterpret_cast<Quad*>(group.swizzled + (tile + lane * kVectorBytes));
  };
  const auto has_line = [&](u32 i, i32 line) { return corners[i].block + line < shape.blocks; };
  const auto masked = [&](u32 i, Quad quad) {
    const auto [row, block] = corners[i];
    if (row + kTileRows <= shape.rows && block + kTileBlocks <= shape.blocks) return quad;
    return without_padding(shape, {row + lane_index(), block}, quad);
  };

  Quad quads[kPieceTiles] = {};
#pragma unroll
  for (u32 i = 0; i < kPieceTiles; ++i) {
    if (kSpec.inverse && i < tiles) quads[i] = *quad_at(i);
#pragma unroll
    for (i32 line = 0; line < kTileBlocks; ++line) {
      if (!kSpec.inverse && has_line(i, line)) quads[i].rows[line] = *word_at(i, line);
    }
  }
#pragma unroll
  for (u32 i = 0; i < kPieceTiles; ++i) {
    if (i >= tiles) break;
    if constexpr (kSpec.inverse) {
      const Quad words = transposed_in_lane(transposed_across_lanes(masked(i, quads[i])));
#pragma unroll
      for (i32 line = 0; line < kTileBlocks; ++line) {
        if (!compact || has_line(i, line)) *word_at(i, line) = words.rows[line];
      }
    } else {
      *quad_at(i) = masked(i, transposed_across_lanes(transposed_in_lane(quads[i])));
    }
  }
}

// For the group's tiles [first, end), which are at most a piece. A piece is moved whole, by the warp that has
// its first tile.
MOIETY_DEVICE void move_tiles(bool compact, const Group& group, u32 first, u32 end) {
  if (!kSpec.aligned || group.ragged) {
#pragma unroll 1
    for (u32 tile = first; tile < end; ++tile)
      move_quad(kSpec, compact, group, tile * kWarpSize + lane_index());
    return;
  }
  first = round_up(first, kPieceTiles);
  if (first >= end) return;
  const u32 tiles = static_cast<u32>(group.shape.padded_bytes()) / kTileBytes - first;
  if constexpr (kSpec.columnwise) {
    move_columns(compact, group, first, tiles);
  } else if (rows_are_vectors(group)) {
    move_vectors(compact, group, first);
  } else {
    move_words(compact, group, first, tiles);
  }
}

MOIETY_DEVICE void zero_rest(u8* out, u32 used, u32 bytes) {
  const u32 thread = blockIdx.x * kThreads + threadIdx.x;
  for (u32 first = used / kVectorBytes * kVectorBytes + thread * kVectorBytes; first < bytes;
       first += gridDim.x * kThreads * kVectorBytes) {
    if (kSpec.aligned && first >= used && first + kVectorBytes <= bytes) {
      *reinterpret_cast<Quad*>(out + first) = {};
      continue;
    }
    for (u32 byte = greater(first, used); byte < lesser(first + kVectorBytes, bytes); ++byte) out[byte] = 0;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moiety_swizzle(const __grid_constant__ Arguments args) {
  const Params& p = args.params;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  find_ends(args);
  const Ends room{static_cast<u32>(p.plain_bytes), static_cast<u32>(p.swizzled_bytes)};
  const Ends used = end_before(groups_within(p.groups, room));

  const Run tiles = Run::of(used.swizzled / kTileBytes, gridDim.x, blockIdx.x);
  const u32 end = tiles.first + tiles.length;
  // A short run is spread over all the warps, as it may hold many small tensors.
  const u32 window = lesser(ceil_div<u32>(tiles.length, kWarps), kPieceTiles);
  Ends start{}, stop{};  // of the tensor last met
  Shape shape{};
  for (u32 first = tiles.first + warp_index() * window; first < end; first += kWarps * window) {
    for (u32 tile = first, last = lesser(first + window, end); tile < last;
         tile = stop.swizzled / kTileBytes) {
      if (tile * kTileBytes >= stop.swizzled) {
        const u32 index = groups_within(p.groups, {room.plain, tile * kTileBytes});
        start = end_before(index), stop = end_before(index + 1);
        shape = shape_of_group(args, index);
      }
      const Group group{shape, p.plain + start.plain, p.swizzled + start.swizzled, is_ragged(kSpec, p)};
      const u32 before = start.swizzled / kTileBytes;
      move_tiles(p.compact, group, tile - before, lesser(last, stop.swizzled / kTileBytes) - before);
    }
  }
  kSpec.inverse ? zero_rest(p.plain, used.plain, room.plain)
                : zero_rest(p.swizzled, used.swizzled, room.swizzled);
}

}  // namespace moiety::swizzle
