// An adapter's product joins a tile's sums as further steps of K, once the scales of the weights and of the
// rows have been applied. Each warp adds to its own sums by mma.sync, with the factor on the M side like the
// weights. wgmma's sums have the same layout, so this serves every tensor-core family.
#pragma once

#include "kernels/common/tiles/operand_tile.h"
#include "kernels/lora/argument.cuh"
#include "kernels/lora/fragments.cuh"
#include "kernels/ptx/grid.cuh"

namespace moiety::lora {

// A warp's sums are `kFragments` runs of 16 weight rows by `kHalves` runs of 8 tokens. Its `Part` of the tile
// says where they start: `position(fragment)` and `token(half)`.
template <class Part>
class Expansion {
 public:
  // `tile` is not empty.
  MOIETY_DEVICE Expansion(const Argument& lora, const GemmParams& p, const Tile& tile, const Part& part)
      : lora_(lora), p_(p), tile_(tile), part_(part) {}

  // `sums_of(half, fragment)` points at a lane's four sums, in the order of ptx::mma.
  template <class SumsOf>
  MOIETY_DEVICE void add_to(const SumsOf& sums_of) const {
    if constexpr (kPresent) {
      ptx::wait_for_previous_kernel();  // which may be the shrink
      for (Walk walk = start_walk(); walk.next();) {
        for_each_factor(walk.adapter(), [&](int part, const LoraFactor& factor, const Matrix& matrix) {
#pragma unroll 1
          for (i32 rank = 0; rank < factor.rank; rank += kRankStep) {
            Weights weights;
            load(weights, part, matrix, rank, factor.rank);
            add_step(sums_of, walk, weights, factor.offset + rank);
          }
        });
      }
    }
  }

 private:
  // It depends on `Part`, so that a kernel with no adapter never looks into its Argument.
  static constexpr bool kPresent = kSpec.lora.present() && Part::kFragments > 0;
  using Lora = Either<kPresent, LoraParams, NoLora>;
  using Walk = AdapterWalk<ceil_div(Part::kHalves, kRowLanes)>;
  static constexpr int kBatch = 2 * kWarpSize / kHalfRows;  // of halves, which are two words of the walk
  using Weights = Quad[Part::kFragments][2];

  // What follows from it is worked out where it is used. The sums leave no registers to hold that through a
  // loop.
  static MOIETY_DEVICE int fresh_lane() { return ptx::fresh_thread_index() % kWarpSize; }

  MOIETY_DEVICE Walk start_walk() const {
    return {lora_, fresh_lane(), [&](int index) {
              const int half = index / kHalfRows, token = part_.token(half) + index % kHalfRows;
              return half < Part::kHalves && token < tile_.rows ? tile_.first_row + token : -1;
            }};
  }

  template <class Body>
  MOIETY_DEVICE void for_each_factor(i32 adapter, const Body& body) const {
#pragma unroll
    for (int part = 0; part < kLoraParts; ++part) {
      const LoraFactor& factor = lora_.factors[part];
      if (has_part(part)) body(part, factor, factor.matrix(factor_type(part), adapter, tile_.group));
    }
  }

  // The factor's column for a row of a fragment; -1 if it has none.
  MOIETY_DEVICE i32 column_at(int part, int fragment, int row) const {
    const i32 place =
        operand_tile::weight_row(kSpec, p_.columns, tile_.first_column, part_.position(fragment) + row);
    return lora_.column_at(kSpec.lora, part, place);
  }

  MOIETY_DEVICE void load(Weights& weights, int part, const Matrix& matrix, i32 step, i32 ranks) const {
    const int lane = fresh_lane();
    const i32 first_rank = step + lane % kRowLanes * 4;
    const DType type = factor_type(part);
    const char* const first = matrix.address(type, first_rank, 0);
    const auto load_all = [&](bool adjacent) {
#pragma unroll
      for (int i = 0; i < 2 * Part::kFragments; ++i) {
        const i32 column = column_at(part, i / 2, i % 2 * kHalfRows + lane / kRowLanes);
        weights[i / 2][i % 2] =
            load_ranks(type, adjacent, first + column * matrix.column_stride * bytes_of(type),
                       matrix.row_stride, column >= 0 ? ranks - first_rank : 0);
      }
    };
    has_adjacent_ranks(type, matrix, ranks) ? load_all(true) : load_all(false);
  }

  // Whether the batch from that half on has any of the present adapter's.
  MOIETY_DEVICE bool has_tokens(const Walk& walk, int half) const {
    if constexpr (!kSpec.lora.by_row) return part_.token(half) < tile_.rows;
    const int second = half + kBatch / 2;
    return (walk.rows_from(half) | (second < Part::kHalves ? walk.rows_from(second) : 0)) != 0;
  }

  // Tokens past the tile's repeat its last, which leaves no branch among a batch's loads. The bound is on
  // offsets that change with each step. One on the tokens would be worked out once, and held in 40 registers.
  template <class SumsOf>
  MOIETY_DEVICE void add_step(const SumsOf& sums_of, const Walk& walk, const Weights& weights,
                              i32 shrunk_column) const {
    const int lane = fresh_lane();
    const char* const rows = lora_.shrunk.address(kShrunk, tile_.first_row, 0);
    const u32 row_bytes = lora_.shrunk_columns() * bytes_of(kShrunk);
    const u32 in_row = (shrunk_column + lane % kRowLanes * 4) * bytes_of(kShrunk);
    const u32 first = in_row + lane / kRowLanes * row_bytes, last = in_row + (tile_.rows - 1) * row_bytes;
#pragma unroll
    for (int start = 0; start < Part::kHalves; start += kBatch) {
      if (Part::kHalves > kBatch && !has_tokens(walk, start)) continue;
      Quad tokens[kBatch];
#pragma unroll
      for (int i = 0; i < lesser(kBatch, Part::kHalves - start); ++i) {
        const u32 offset = lesser(first + part_.token(start + i) * row_bytes, last);
        const uint2 words = *reinterpret_cast<const uint2*>(rows + offset);
        tokens[i] = {{words.x, words.y}};
      }
#pragma unroll
      for (int i = 0; i < lesser(kBatch, Part::kHalves - start); ++i)
        add_half([&](int fragment) { return sums_of(start + i, fragment); }, weights, tokens[i],
                 walk.rows_from(start + i));
    }
  }

  // A request's tokens are adjacent, so an adapter mostly has all of a half or none of it.
  template <class SumsOf>
  static MOIETY_DEVICE void add_half(const SumsOf& sums_of, const Weights& weights, const Quad& tokens,
                                     u8 own_rows) {
    const auto add = [&](u32 own_tokens) {
#pragma unroll
      for (int fragment = 0; fragment < Part::kFragments; ++fragment) {
        float* const sums = sums_of(fragment);
        float added[] = {sums[0], sums[1], sums[2], sums[3]};
        multiply(added, weights[fragment][0], weights[fragment][1], tokens);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = has_bit(own_tokens, i % 2) ? added[i] : sums[i];
      }
    };
    if (own_rows == 0xff) {
      add(~0U);
    } else if (own_rows != 0) {
      add(own_rows >> fresh_lane() % kRowLanes * 2);
    }
  }

  const Lora& lora_;
  const GemmParams& p_;
  const Tile& tile_;
  Part part_;
};

}  // namespace moiety::lora
