// A tile of one expert's gradient is a block of a GEMM whose k runs along the group's rows: dy.T is its x,
// and x.T its column-major weights. One thread sums a tile over all the rows, a slab at a time, so the bits
// do not depend on the tiles. A popular expert is cut into smaller ones.
#include "src/cpu/wgrad.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <utility>

#include "src/cpu/dispatch.h"
#include "src/cpu/thread_memory.h"
#include "src/cpu/threads.h"

namespace moiety::cpu {
namespace {

constexpr i32 kSlabRows = 512;
constexpr i32 kSlabGranule = 32;  // the deepest step of any kernel
constexpr i32 kMaxTileRows = 128, kMaxTileColumns = 512;

// Room for `columns` of each row of a slab. The spare cache line keeps the rows out of each other's sets.
template <i32 kColumns>
using SlabRoom = float[kSlabRows * (kColumns + kSumsPadding)];

struct alignas(kCacheLine) Room {
  SlabRoom<kMaxTileRows> left;
  SlabRoom<kMaxTileColumns> right;
  float earlier_sums[Scratch::kSums];
};

struct Operand {
  Matrix values;
  const i32* gather;  // null if its rows are the groups'
  i32 columns;

  bool is_plain() const { return gather == nullptr && values.column_stride == 1; }
};

// out[e] = left.T @ right, or its transpose, whichever makes a tile's rows contiguous in out.
struct Product {
  Operand left, right;
  bool transposed;

  Product(const WgradSpec& spec, const WgradParams& p)
      : left{p.dy, spec.gathered == Gathered::dy ? p.gather : nullptr, p.n},
        right{p.x, spec.gathered == Gathered::x ? p.gather : nullptr, p.k},
        transposed(p.out.first.row_stride == 1 && p.out.first.column_stride != 1) {
    if (transposed) std::swap(left, right);
  }
};

struct Tile {
  Range rows, columns;  // which are columns of the left and of the right operand
};

// The operand's `slab` of rows by `columns`, transposed, in place or else as a copy in `room`.
Matrix slab_of(DType type, const Operand& operand, Range slab, Range columns, bool in_place, float* room) {
  const Matrix& from = operand.values;
  if (in_place) return {from.address(type, slab.first, columns.first), from.column_stride, from.row_stride};
  const Matrix copy{room, 1,
                    round_up(columns.depth * bytes_of(type), kCacheLine) / bytes_of(type) + kSumsPadding};
  with_float_type(type, [&]<DType kType>() {
    constexpr size_t kBytes = bytes_of(kType);
    for (i32 row = 0; row < slab.depth; ++row) {
      const i32 source = operand.gather != nullptr ? operand.gather[slab.first + row] : slab.first + row;
      if (from.column_stride == 1) {
        std::memcpy(copy.address(kType, 0, row), from.address(kType, source, columns.first),
                    columns.depth * kBytes);
        continue;
      }
      for (i32 i = 0; i < columns.depth; ++i)
        std::memcpy(copy.address(kType, i, row), from.address(kType, source, columns.first + i), kBytes);
    }
  });
  return copy;
}

// One group, and the tiles of its gradient.
struct Group {
  i32 index = -1;
  i32 begin = 0, end = 0;
  i32 tile_rows = 0, tile_columns = 0;
  i64 bands = 1, tiles = 0;
};

class Wgrad {
 public:
  Wgrad(const Kernel& kernel, const WgradSpec& spec, const WgradParams& p)
      : kernel_(kernel),
        spec_{.input = spec.input, .output = spec.output, .accumulate = spec.accumulate},
        p_(p),
        product_(spec, p) {}

  void run() const {
    constexpr double kTilesPerThread = 4;
    const double work = (static_cast<double>(p_.grouping().end()) + p_.groups) * p_.n * p_.k;
    const int threads = threads_for(work);
    const double most_work = threads == 1 ? work : work / (kTilesPerThread * threads);
    Scratch* const scratch = memory_for<Scratch>(threads);
    Room* const rooms = memory_for<Room>(threads);

    std::atomic<i64> next = 0;
    on_threads(threads, [&](Worker worker) {
      Group group;
      i64 group_start = 0;  // the number of its first tile
      for (i64 index = next++; worker.goes_on(); index = next++) {
        while (index >= group_start + group.tiles) {
          if (group.index + 1 == p_.groups) return;
          group_start += group.tiles;
          group = after(group, most_work);
        }
        compute(group, tile_of(group, index - group_start), scratch[worker.index()], rooms[worker.index()],
                worker);
      }
    });
  }

 private:
  // The next group, in the largest tiles that take at most `most_work` products each.
  Group after(const Group& previous, double most_work) const {
    const auto [begin, end] = p_.grouping().after(previous.end, previous.index + 1);
    Group group{previous.index + 1, begin, end};
    if (group.begin == group.end && spec_.accumulate) return group;
    const i32 row_granule = 2 * kernel_.row_granule;  // as the kernels for column-major weights take them
    const double area = most_work / greater(group.end - group.begin, 1);
    const auto within = [](double wanted, i32 granule, i32 most) {
      return static_cast<i32>(std::clamp<double>(wanted, granule, most)) / granule * granule;
    };
    const i32 tallest = lesser(kernel_.block_rows, kMaxTileRows);
    const i32 widest = lesser(kernel_.block_width, kMaxTileColumns);
    const i32 rows = product_.left.columns, columns = product_.right.columns;
    group.tile_columns =
        even_share(columns, within(area / lesser(tallest, rows), kColumnGranule, widest), kColumnGranule);
    group.tile_rows = even_share(
        rows, within(area / lesser(group.tile_columns, columns), row_granule, tallest), row_granule);
    group.bands = ceil_div(rows, group.tile_rows);
    group.tiles = group.bands * ceil_div(columns, group.tile_columns);
    return group;
  }

  Tile tile_of(const Group& group, i64 index) const {
    const auto first_row = static_cast<i32>(index % group.bands * group.tile_rows);
    const auto first_column = static_cast<i32>(index / group.bands * group.tile_columns);
    return {{first_row, lesser(group.tile_rows, product_.left.columns - first_row)},
            {first_column, lesser(group.tile_columns, product_.right.columns - first_column)}};
  }

  Matrix out_of(i32 expert, const Tile& tile) const {
    Matrix out = p_.out.matrix(spec_.output, expert);
    if (product_.transposed) std::swap(out.row_stride, out.column_stride);
    out.data = out.address(spec_.output, tile.rows.first, tile.columns.first);
    return out;
  }

  void compute(const Group& group, const Tile& tile, Scratch& scratch, Room& room, Worker worker) const {
    const i32 columns = tile.columns.depth;
    GemmParams params{.out = out_of(group.index, tile), .n = columns, .columns = columns};
    Block block{.spec = spec_,
                .params = params,
                .rows = tile.rows.depth,
                .columns = columns,
                .spans = {{0, columns, 0}, {}},
                .scratch = scratch,
                .sums_stride = round_up(columns, kColumnGranule) + kSumsPadding};
    float* const sums = block.sums(0);
    float* const sums_end = block.sums(round_up(block.rows, kernel_.row_granule));
    std::fill(sums, sums_end, 0.0F);

    const i32 slab_rows =
        group.end > group.begin ? even_share(group.end - group.begin, kSlabRows, kSlabGranule) : 0;
    for (i32 first = group.begin; first < group.end; first += params.k) {
      if (!worker.goes_on()) return;
      const Range slab{first, lesser(slab_rows, group.end - first)};
      // A kernel reorders the sums when it ends, so each slab has sums of its own.
      const bool follows = first > group.begin;
      if (follows) {
        std::copy(sums, sums_end, room.earlier_sums);
        std::fill(sums, sums_end, 0.0F);
      }
      // The kernels read their x a row at a time, which here is down a column, and so is best kept in cache.
      const Operand& left = product_.left;
      params.x = slab_of(spec_.input, left, slab, tile.rows,
                         left.gather == nullptr && left.values.row_stride == 1, room.left);
      block.w =
          slab_of(spec_.input, product_.right, slab, tile.columns, product_.right.is_plain(), room.right);
      params.k = slab.depth;
      kernel_.multiply(block);
      if (follows) std::transform(sums, sums_end, room.earlier_sums, sums, std::plus<>());
    }
    kernel_.finish(block);
  }

  const Kernel& kernel_;
  GemmSpec spec_;
  const WgradParams& p_;
  Product product_;
};

}  // namespace

void grouped_wgrad(const Kernel& kernel, const WgradSpec& spec, const WgradParams& params) {
  if (params.groups > 0 && params.n > 0 && params.k > 0) Wgrad(kernel, spec, params).run();
}

}  // namespace moiety::cpu
