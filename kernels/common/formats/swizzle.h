// Moving the scales of a group of tensors between the plain layout and the swizzled one.
#pragma once

#include "kernels/common/formats/scale_layout.h"
#include "kernels/common/views/operands.h"

namespace moiety::swizzle {

using namespace scale_layout;

struct Spec {
  bool inverse;     // from swizzled to plain
  bool columnwise;  // blocks run down the data's columns
  bool aligned;     // both buffers start on 16-byte boundaries

  bool operator==(const Spec&) const = default;
};

// The tensors lie back to back in both buffers. One that does not fit in either is left out, with all that
// follow it, and the rest of the output is 0.
struct Params {
  u8* plain;
  u8* swizzled;
  i32 plain_bytes, swizzled_bytes;
  IndexMatrix shapes;  // [groups, 2]: the rows and columns of each data tensor; a negative one counts as 0
  i32 groups, block;
  bool compact;  // the plain layout's outer dimension is not padded
  bool shapes_on_host;
  // If not 0, the plain scales are one matrix with no padding, and each tensor has this many blocks. Only for
  // swizzling row-wise.
  i32 matrix_columns;
};

MOIETY_INLINE Shape shape_of(const Spec& spec, const Params& p, i64 rows, i64 columns) {
  const auto clamped = [](i64 extent) {
    return static_cast<i32>(lesser<i64>(greater<i64>(extent, 0), kMaxExtent));
  };
  if (p.matrix_columns != 0) return {clamped(rows), p.matrix_columns};
  return Shape::of(clamped(rows), clamped(columns), p.block, spec.columnwise);
}

MOIETY_INLINE constexpr i64 plain_bytes_of(const Spec& spec, const Params& p, Shape shape) {
  if (p.matrix_columns != 0) return i64{shape.rows} * shape.blocks;
  if (!p.compact) return shape.padded_bytes();
  return spec.columnwise ? i64{shape.blocks} * shape.padded_rows() : i64{shape.rows} * shape.padded_blocks();
}

// Whether the plain rows are not whole words.
MOIETY_INLINE constexpr bool is_ragged(const Spec& spec, const Params& p) {
  return !spec.inverse && !spec.columnwise && p.matrix_columns % kTileBlocks != 0;
}

// Where a quad starts.
struct Corner {
  i32 row, block;
};

// One tensor's scales in both buffers.
struct Group {
  Shape shape;
  u8* plain;
  u8* swizzled;
  bool ragged;

  MOIETY_INLINE u8* quad_at(Corner corner) const {
    return swizzled + shape.swizzled_index(corner.row, corner.block);
  }
};

// The four blocks of each of four rows.
struct alignas(kVectorBytes) Quad {
  u32 rows[4];
};

template <class T>
MOIETY_INLINE void copy([[maybe_unused]] const Spec& spec, void* to, const void* from) {
#ifdef __CUDA_ARCH__
  if (spec.aligned) {
    *static_cast<T*>(to) = *static_cast<const T*>(from);
  } else {
    memcpy(to, from, sizeof(T));
  }
#else
  __builtin_memcpy(to, from, sizeof(T));
#endif
}

// Tasks `width` blocks wide go down `together` of a tile's 32 lines, and then along the blocks.
MOIETY_INLINE Corner corner_of(Shape shape, u32 task, u32 together, u32 width) {
  const u32 across = shape.padded_blocks() / width;
  const u32 line = task / together / across * together + task % together;
  return {static_cast<i32>(line / kRowsApart * kTileRows + line % kRowsApart),
          static_cast<i32>(task / together % across * width)};
}

// The order makes 32 neighbours touch whole 32-byte sectors on both sides. Column-wise, a tile does that.
// Row-wise, it takes four rows of each of eight tiles.
MOIETY_INLINE Corner corner_of(const Spec& spec, Shape shape, u32 quad) {
  return corner_of(shape, quad, spec.columnwise ? kRowsApart : 4, kTileBlocks);
}

// Which bytes of a row's word are scales, and not padding.
MOIETY_INLINE u32 mask_of(Shape shape, i32 row, i32 block) {
  return row < shape.rows ? ~0U >> 8 * greater(block + kTileBlocks - shape.blocks, 0) : 0;
}

MOIETY_INLINE u32 read_plain(const Spec& spec, const Group& group, i32 row, i32 block) {
  const Shape shape = group.shape;
  u32 word = 0;
  if (row >= shape.rows) return word;
  if (!spec.columnwise && !group.ragged) {
    copy<u32>(spec, &word, group.plain + shape.plain_index(row, block, false));
    return word;
  }
  for (i32 i = 0; i < kTileBlocks; ++i) {
    const i64 index =
        spec.columnwise ? shape.plain_index(row, block + i, true) : i64{row} * shape.blocks + block + i;
    if (block + i < shape.blocks) word |= u32{group.plain[index]} << 8 * i;
  }
  return word;
}

MOIETY_INLINE void write_plain(const Spec& spec, bool compact, const Group& group, i32 row, i32 block,
                               u32 word) {
  const Shape shape = group.shape;
  if (!spec.columnwise && (!compact || row < shape.rows))
    copy<u32>(spec, group.plain + shape.plain_index(row, block, false), &word);
  for (i32 i = 0; spec.columnwise && i < kTileBlocks; ++i) {
    if (!compact || block + i < shape.blocks)
      group.plain[shape.plain_index(row, block + i, true)] = word >> 8 * i;
  }
}

// Padding is written as 0, whatever the source holds.
MOIETY_INLINE Quad without_padding(Shape shape, Corner corner, Quad quad) {
  for (i32 i = 0; i < 4; ++i) quad.rows[i] &= mask_of(shape, corner.row + i * kRowsApart, corner.block);
  return quad;
}

MOIETY_INLINE Quad read_quad(const Spec& spec, const Group& group, Corner corner) {
  Quad quad{};
  if (spec.inverse) copy<Quad>(spec, &quad, group.quad_at(corner));
  for (i32 i = 0; !spec.inverse && i < 4; ++i)
    quad.rows[i] = read_plain(spec, group, corner.row + i * kRowsApart, corner.block);
  return quad;
}

MOIETY_INLINE void write_quad(const Spec& spec, bool compact, const Group& group, Corner corner, Quad quad) {
  quad = without_padding(group.shape, corner, quad);
  if (!spec.inverse) copy<Quad>(spec, group.quad_at(corner), &quad);
  for (i32 i = 0; spec.inverse && i < 4; ++i)
    write_plain(spec, compact, group, corner.row + i * kRowsApart, corner.block, quad.rows[i]);
}

// One of the group's `shape.padded_bytes() / 16` quads.
MOIETY_INLINE void move_quad(const Spec& spec, bool compact, const Group& group, u32 index) {
  const Corner corner = corner_of(spec, group.shape, index);
  write_quad(spec, compact, group, corner, read_quad(spec, group, corner));
}

// A GPU takes shapes that are on the host among its arguments, of which 4 KB are allowed.
constexpr int kListedShapes = 480;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

struct Arguments {
  Params params;
  bool uniform;  // every shape is the first that is listed
  i32 listed[kListedShapes][2];
};

// A place in both buffers: for each warp, and for the end of each group.
MOIETY_INLINE constexpr int shared_bytes(int groups) {
  return (kWarps + groups) * static_cast<int>(2 * sizeof(u32));
}

}  // namespace moiety::swizzle
