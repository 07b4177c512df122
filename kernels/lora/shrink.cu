// An adapter's shrunk rows: scale * x @ factor.T, for any card.
//
// All warps have one role. A block takes a few rows of one group by one step of the rank, and its warps share
// out the width. Their sums meet in shared memory and are added in order, so a row's bits depend neither on
// its batch nor on any strides.
#include "kernels/device/shared.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/lora/fragments.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::lora {

constexpr int kHalves = kShrinkRows / kHalfRows;
constexpr int kChunk = kRowLanes * kRunLength;  // of the width, for two instructions
constexpr int kBatch = kHasMma && kSpec.x_storage == Storage::row_major ? 2 : 1;  // chunks in flight
constexpr bool kMayTurn = kHasMma && kSpec.w_storage != Storage::row_major;
static_assert(kShrinkRows == kWarpSize && kShrinkRows * kRankStep == 2 * kThreads);

// The rank, within its step, that a lane has in a half of the factor's operand.
MOIETY_DEVICE int own_rank(int half) {
  const int row = lane_index() / kRowLanes;
  return row / 2 * 4 + half * 2 + row % 2;
}

// A chunk of a factor whose ranks are adjacent. A lane loads four of them in each of four columns. Turned,
// those are its run of two ranks.
class TurnedChunk {
 public:
  MOIETY_DEVICE void load(DType type, const Matrix& factor, i32 first_rank, i32 ranks, i32 first, i32 width) {
    const int row = lane_index() / kRowLanes;
    const i32 rank = first_rank + lane_index() % kRowLanes * 4,
              column = first + row / 2 * kRunLength + row % 2;
    const char* const start = factor.address(type, rank, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      columns_[i] = load_ranks(type, true, start + 2 * i * factor.column_stride * bytes_of(type), 1,
                               column + 2 * i < width ? ranks - rank : 0);
    }
  }

  // Like RowRun::quad, for that `half` of the ranks.
  MOIETY_DEVICE Quad quad(int half, int index) const {
    return {{ptx::transpose(columns_[2 * index].words[half]),
             ptx::transpose(columns_[2 * index + 1].words[half])}};
  }

 private:
  Quad columns_[4];
};

// The warp's share of the sums, with the rank on the M side, for the tokens whose bits are set.
template <bool kTurned>
MOIETY_DEVICE void sum_share(float (&sums)[kHalves][4], const LoraStepParams& p, const Tile& tile, int part,
                             i32 adapter, u32 tokens) {
  const DType type = factor_type(part);
  const LoraFactor& factor = p.lora.factors[part];
  const Matrix matrix = factor.matrix(type, adapter, tile.group);
  const int own_row = lane_index() / kRowLanes;
  const i32 width = p.lora.width, first_rank = tile.first_column - factor.offset;
  i32 sources[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int token = half * kHalfRows + own_row;
    sources[half] = has_bit(tokens, token) ? p.row_of_x(tile.first_row + token) : -1;
  }

#pragma unroll 1
  for (i32 start = warp_index() * kChunk; start < width; start += kBatch * kWarps * kChunk) {
    RowRun ranks[kBatch][2], rows[kBatch][kHalves];
    [[maybe_unused]] TurnedChunk turned[kBatch];
#pragma unroll
    for (int chunk = 0; chunk < kBatch; ++chunk) {
      const i32 corner = start + chunk * kWarps * kChunk,
                first = corner + lane_index() % kRowLanes * kRunLength;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        rows[chunk][half].load(kShrunk, kSpec.x_storage, p.x, sources[half], first,
                               sources[half] >= 0 ? width : 0,
                               [&](i32 column) { return p.lora.place_of(kSpec.lora, part, column); });
      }
      if constexpr (kTurned) turned[chunk].load(type, matrix, first_rank, factor.rank, corner, width);
#pragma unroll
      for (int half = 0; half < 2 && !kTurned; ++half) {
        const i32 rank = first_rank + own_rank(half);
        ranks[chunk][half].load(type, kSpec.w_storage, matrix, rank, first, rank < factor.rank ? width : 0,
                                [](i32 column) { return column; });
      }
    }
#pragma unroll
    for (int step = 0; step < 2 * kBatch; ++step) {
      const auto quad = [&](int half) {
        if constexpr (kTurned) return turned[step / 2].quad(half, step % 2);
        return ranks[step / 2][half].quad(step % 2);
      };
      const Quad upper = quad(0), lower = quad(1);
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        multiply(sums[half], upper, lower, rows[step / 2][half].quad(step % 2));
    }
  }
}

// With few tiles, several blocks take turns at each one's adapters. The first also has the rows with none.
struct Turn {
  u32 own, count;
};

// Calls `body(adapter, tokens)` for the block's own. Returns a bit for each of the rows that it is to write.
template <class Body>
MOIETY_DEVICE u32 for_own_adapters(AdapterWalk<1> walk, const Tile& tile, Turn turn, const Body& body) {
  const u32 all = kAllLanes >> (kShrinkRows - tile.rows);
  u32 own = 0, unnamed = all;
  for (u32 wait = turn.own; walk.next(); wait = (wait == 0 ? turn.count : wait) - 1) {
    const u32 tokens = walk.rows_from(0) & all;
    unnamed &= ~tokens;
    if (wait != 0) continue;
    own |= tokens;
    body(walk.adapter(), tokens);
  }
  return turn.own == 0 ? own | unnamed : own;
}

MOIETY_DEVICE void shrink_tile(const LoraStepParams& p, const Tile& tile, int part, Turn turn) {
  auto& shares = *reinterpret_cast<ShrinkSums*>(shared_memory);
  auto& own = shares[warp_index()];
  const int lane = lane_index();
  const LoraFactor& factor = p.lora.factors[part];
  const AdapterWalk<1> walk(p.lora, lane,
                            [&](int token) { return token < tile.rows ? tile.first_row + token : -1; });

  // A warp takes its share in several trips, of which then only the first waits for memory.
  const u32 written = for_own_adapters(walk, tile, turn, [&](i32 adapter, u32 /*tokens*/) {
    const DType type = factor_type(part);
    const i32 first = tile.first_column - factor.offset;
    prefetch_factor(type, factor.matrix(type, adapter, tile.group), factor.rank, p.lora.width, first,
                    lesser(first + kRankStep, factor.rank));
  });
  if (written == 0) return;
  if (p.only_x_pending) ptx::wait_and_allow_next_kernel();
  u32 summed = 0;
  for_own_adapters(walk, tile, turn, [&](i32 adapter, u32 tokens) {
    float sums[kHalves][4] = {};
    const DType type = factor_type(part);
    if (kMayTurn && has_adjacent_ranks(type, factor.matrix(type, adapter, tile.group), factor.rank)) {
      sum_share<kMayTurn>(sums, p, tile, part, adapter, tokens);
    } else {
      sum_share<false>(sums, p, tile, part, adapter, tokens);
    }
    summed |= tokens;
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i) {
      const int half = i / 4, token = half * kHalfRows + lane % kRowLanes * 2 + i % 2;
      if (has_bit(tokens, token)) own[token][own_rank(i / 2 % 2)] = sums[half][i % 4];
    }
  });
  __syncthreads();

#pragma unroll
  for (int index = static_cast<int>(threadIdx.x); index < kShrinkRows * kRankStep; index += kThreads) {
    const int token = index / kRankStep, rank = index % kRankStep;
    if (!has_bit(written, token)) continue;
    const i32 row = tile.first_row + token, column = tile.first_column + rank;
    float sum = 0;
    if (factor.holds(column) && has_bit(summed, token)) {
#pragma unroll
      for (const auto& share : shares) sum += share[token][rank];
    }
    p.lora.shrunk.store(kShrunk, row, column, factor.scale * sum);
  }
  __syncthreads();  // before the next tile's sums replace these
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    moiety_lora_shrink(const __grid_constant__ LoraStepParams p) {
  if (!p.only_x_pending) ptx::wait_and_allow_next_kernel();
  const GemmParams grouped{
      .offsets = p.offsets, .rows = p.rows, .groups = p.groups, .columns = p.lora.shrunk_columns()};
  Schedule schedule(grouped, {.max_rows = kShrinkRows, .columns = kRankStep, .band = 1});
  const i64 tiles = shrink_tiles(p.rows, p.groups, p.lora.shrunk_columns());
  const u32 turns = kSpec.lora.by_row && tiles < gridDim.x ? gridDim.x / static_cast<u32>(tiles) : 1;
  for (u32 task = blockIdx.x;; task += gridDim.x) {
    const Tile tile = schedule.tile(task / turns);
    if (tile.group < 0) break;
#pragma unroll
    for (int part = 0; part < kLoraParts; ++part) {
      if (has_part(part) && p.lora.factors[part].holds(tile.first_column))
        shrink_tile(p, tile, part, {task % turns, turns});
    }
  }
  // Other blocks with no tile make room at once. One is enough to hold back the next kernel.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

}  // namespace moiety::lora
