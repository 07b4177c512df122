// Grouped GEMM on CUDA cores, for any card, element type, quantized format, strides and alignment.
//
// All threads have one role. A block takes tiles in turn; for each step of K it reads single elements into
// registers, multiplies the previous step out of shared memory meanwhile, and swaps stages at one barrier.
#include "configuration.h"  // generated: kSpec and kTactic
#include "kernels/gemm/row_sums.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/gemm/simt/plan.h"
#include "kernels/gemm/zero_tail.cuh"
#include "kernels/lora/argument.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::simt {

constexpr bool kGated = is_gated(kSpec.activation);
constexpr int kOwnColumns = kBlockRows / kSide;  // of each block
constexpr int kOwnTokens = kTactic.max_tokens / kSide;

struct alignas(kVectorBytes) Stage {
  float weights[kDepth][kWeightRows + kPadding];
  float tokens[kDepth][kTactic.max_tokens + kPadding];
};
static_assert(kStages * sizeof(Stage) == shared_bytes(kTactic));

extern __shared__ Stage stages[];

using Sums = float[kOwnTokens][2][kOwnColumns];

constexpr bool kQuantized = kSpec.codes != DType::none;

// One thread's share of reading `kRows` rows of a matrix: one k of every 16th row. Neighbouring threads go
// along whichever dimension is closer in memory.
template <int kRows>
class Reader {
 public:
  // `row_at` gives the matrix row for each position in the tile.
  template <class RowAt>
  MOIETY_DEVICE Reader(const Matrix& matrix, RowAt row_at) : matrix_(matrix) {
    const bool along_k = llabs(matrix.column_stride) <= llabs(matrix.row_stride);
    const int fast = static_cast<int>(threadIdx.x) % kSide;
    const int slow = static_cast<int>(threadIdx.x) / kSide;
    own_k_ = along_k ? fast : slow;
    first_position_ = along_k ? slow : fast;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows_[i] = row_at(first_position_ + i * kSide);
  }

  MOIETY_DEVICE void read(i32 first_k, i32 depth) {
    const i32 k = first_k + own_k_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // Hides that the row stays the same. Otherwise its 64-bit address is kept, and spills.
      asm volatile("" : "+r"(rows_[i]));
      values_[i] = k < depth ? matrix_.load(kSpec.input, rows_[i], k) : 0;
    }
  }

  MOIETY_DEVICE void write(float (&stage)[kDepth][kRows + kPadding]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) stage[own_k_][first_position_ + i * kSide] = values_[i];
  }

 private:
  static constexpr int kCount = kRows / kSide;

  Matrix matrix_;
  int own_k_, first_position_;
  i32 rows_[kCount];
  float values_[kCount];
};

MOIETY_DEVICE int first_own_column() { return static_cast<int>(threadIdx.x) % kSide * kOwnColumns; }
MOIETY_DEVICE int first_own_token() { return static_cast<int>(threadIdx.x) / kSide * kOwnTokens; }

MOIETY_DEVICE void multiply_stage(Sums& sums, const Stage& stage) {
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
#pragma unroll
    for (int token = 0; token < kOwnTokens; ++token) {
#pragma unroll
      for (int i = 0; i < 2 * kOwnColumns; ++i) {
        const int block = i / kOwnColumns;
        const int column = i % kOwnColumns;
        sums[token][block][column] += stage.tokens[k][first_own_token() + token] *
                                      stage.weights[k][block * kBlockRows + first_own_column() + column];
      }
    }
  }
}

// Positions outside the tile repeat its last row or column. Their sums are never stored.
MOIETY_DEVICE i32 weight_row_at(const GemmParams& p, const Tile& tile, int position) {
  const i32 column = tile.first_column + (kGated ? position % kBlockRows : position);
  const GateRows rows = weight_rows_of(kSpec, lesser(column, p.columns - 1), p.columns);
  return position < kBlockRows ? rows.gate : rows.up;
}

MOIETY_DEVICE i32 token_row_at(const GemmParams& p, const Tile& tile, int position) {
  const i32 row = tile.first_row + lesser(position, tile.rows - 1);
  return kSpec.gather ? p.gather[row] : row;
}

// Decoding takes too many registers to hold a step ahead, so the values go straight to the stage.
MOIETY_DEVICE void multiply_quantized_tile(Sums& sums, const GemmParams& p, const Tile& tile) {
  const int own_k = static_cast<int>(threadIdx.x) % kSide;
  const int first_position = static_cast<int>(threadIdx.x) / kSide;
  [[maybe_unused]] const GroupStart start = p.x_scales.start_of(p.grouping(), tile.group);
  for (i32 k = own_k; k - own_k < p.k; k += kDepth) {
    Stage& stage = stages[k / kDepth % kStages];
    const Matrix codes = p.w.matrix(kSpec.codes, tile.group);
#pragma unroll 1
    for (int position = first_position; position < kWeightRows; position += kSide) {
      const i32 row = weight_row_at(p, tile, position);
      stage.weights[own_k][position] =
          k < p.k ? RowScales(p.w_scales, tile.group, row).weight(kSpec.unit(), codes, row, k) : 0;
    }
#pragma unroll 1
    for (int position = first_position; position < kTactic.max_tokens; position += kSide) {
      const i32 row = token_row_at(p, tile, position);
      float value = k < p.k ? load_code(kSpec.input, p.x, row, k) : 0;
      if (is_narrow(kSpec.input) && k < p.k) value *= p.x_scales.at(start, row, k, p.k);
      stage.tokens[own_k][position] = value;
    }
    __syncthreads();
    multiply_stage(sums, stage);
  }
  __syncthreads();
}

MOIETY_DEVICE void multiply_tile(Sums& sums, const GemmParams& p, const Tile& tile) {
  Reader<kWeightRows> weights(p.w.matrix(kSpec.input, tile.group),
                              [&](int position) { return weight_row_at(p, tile, position); });
  Reader<kTactic.max_tokens> tokens(p.x, [&](int position) { return token_row_at(p, tile, position); });

  weights.read(0, p.k);
  tokens.read(0, p.k);
  for (i32 k = 0; k < p.k; k += kDepth) {
    Stage& stage = stages[k / kDepth % kStages];
    weights.write(stage.weights);
    tokens.write(stage.tokens);
    __syncthreads();
    weights.read(k + kDepth, p.k);
    tokens.read(k + kDepth, p.k);
    multiply_stage(sums, stage);
  }
  __syncthreads();
}

// One part of an adapter's product, for one of a thread's tokens.
MOIETY_DEVICE void expand_row(float (&sums)[2][kOwnColumns], const LoraParams& lora, int part,
                              const GemmParams& p, const Tile& tile, i32 row) {
  const i32 adapter = lora.adapter_of(kSpec.lora, row);
  if (adapter < 0) return;
  const LoraFactor& factor = lora.factors[part];
  const Matrix matrix = factor.matrix(lora::factor_type(part), adapter, tile.group);
#pragma unroll
  for (int i = 0; i < 2 * kOwnColumns; ++i) {
    const int block = i / kOwnColumns, own = i % kOwnColumns;
    const i32 column = lora.column_at(kSpec.lora, part,
                                      weight_row_at(p, tile, block * kBlockRows + first_own_column() + own));
#pragma unroll 1
    for (i32 rank = 0; column >= 0 && rank < factor.rank; ++rank) {
      sums[block][own] += lora.shrunk.load(kSpec.lora.shrunk, row, factor.offset + rank) *
                          matrix.load(lora::factor_type(part), rank, column);
    }
  }
}

MOIETY_DEVICE void add_lora(Sums& sums, const LoraParams& lora, const GemmParams& p, const Tile& tile) {
#pragma unroll
  for (int i = 0; i < kLoraParts * kOwnTokens; ++i) {
    const int part = i / kOwnTokens, token = first_own_token() + i % kOwnTokens;
    if (lora::has_part(part) && token < tile.rows)
      expand_row(sums[i % kOwnTokens], lora, part, p, tile, tile.first_row + token);
  }
}
MOIETY_DEVICE void add_lora(Sums& /*sums*/, lora::NoLora /*lora*/, const GemmParams& /*p*/,
                            const Tile& /*tile*/) {}

MOIETY_DEVICE void store_tile(const Sums& sums, const GemmParams& p, const Tile& tile) {
  const i32 first_row = tile.first_row + first_own_token();
  float row_sums[kOwnTokens] = {};
#pragma unroll
  for (int i = 0; i < (kGated ? 1 : 2) * kOwnColumns; ++i) {
    const int block = i / kOwnColumns;
    const int own = i % kOwnColumns;
    const i32 column = tile.first_column + block * kBlockRows + first_own_column() + own;
    if (column >= p.columns) break;
    const EpilogueColumn terms = load_column(kSpec, p, tile.group, column);
#pragma unroll
    for (int token = 0; token < kOwnTokens; ++token) {
      if (first_own_token() + token >= tile.rows) break;
      row_sums[token] +=
          store_all(kSpec, p, terms, first_row + token, column, sums[token][block][own], sums[token][1][own]);
    }
  }
#pragma unroll
  for (int token = 0; token < kOwnTokens; ++token) {
    store_row_sum<kSide>(kSpec, p, first_own_token() + token < tile.rows, first_row + token,
                         tile.first_column / kWeightRows, row_sums[token]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kTactic.blocks_per_sm)
    moiety_gemm_simt(const __grid_constant__ GemmParams p, const __grid_constant__ lora::Argument lora) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  Schedule schedule(p, tile_shape(kSpec, kTactic));
  for (u32 number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = schedule.tile(number);
    if (tile.group < 0) {
      zero_tail(kSpec, p, tile.first_row, warp_index(), kThreads / kWarpSize);
      return;
    }
    Sums sums = {};
    kQuantized ? multiply_quantized_tile(sums, p, tile) : multiply_tile(sums, p, tile);
    add_lora(sums, lora, p, tile);
    store_tile(sums, p, tile);
  }
}

}  // namespace moiety::simt
