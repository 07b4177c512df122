// The mma kernel's fast epilogue. A lane finishes and rounds its sums where they lie, so that only 16-bit
// outputs are turned through shared memory. It then stores 8 adjacent columns of a row.
#pragma once

#include "kernels/gemm/stage_scales.cuh"
#include "kernels/gemm/warp_operands.cuh"

namespace moiety::mma {

using namespace warp_tile;

// A warp's outputs come in strips of 8 columns. A lane has one column of each, and four tokens of each step.
class RoundedOutputs {
 public:
  static constexpr int kStrips = output_blocks(kSpec) * kWarpRows / kVectorLength;

  // One step of tokens. Each column of a strip is two vectors, which its four lanes fill.
  struct Slice {
    uint4 vectors[kStrips][2 * kVectorLength];
  };

  MOIETY_DEVICE RoundedOutputs(const Sums& sums, const GemmParams& p, const Tile& tile, const Share& share)
      : p_(p), tile_(tile), share_(share) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const i32 column = lesser(first_column(strip) + own_column(), p.columns - 1);
      const EpilogueColumn terms = load_column(kSpec, p, tile.group, column);
#pragma unroll
      for (int half = 0; half < 2 * kWarpSteps; ++half) {
        const auto output = [&](int i) {
          const int token = share.token(half / 2) + half % 2 * 8 + lane_ % 4 * 2 + i;
          const GateAndUp z = gate_and_up(sums[half / 2][half % 2], strip, i);
          return finish(kSpec, p, terms, tile.first_row + lesser(token, tile.rows - 1), z.gate, z.up);
        };
        pairs_[half][strip] = pack(kSpec.output, output(0), output(1));
      }
    }
  }

  MOIETY_DEVICE void store(Slice& slice) const {
#pragma unroll
    for (int step = 0; step < kWarpSteps; ++step) {
      if (share_.token(step) >= tile_.rows) break;
      __syncwarp();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        auto* const halves = reinterpret_cast<uint2*>(&vector(slice, strip, own_column(), lane_ / 2 % 2));
        halves[lane_ % 2] = {pairs_[2 * step][strip], pairs_[2 * step + 1][strip]};
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < 2 * kStrips; first += kQuad) store_pieces(slice, step, first);
    }
  }

 private:
  static constexpr int kQuad = 4;

  MOIETY_DEVICE i32 first_column(int strip) const {
    const int row = strip * (gates_alternate(kSpec) ? kInstructionRows : kVectorLength);
    return tile_.first_column + column_of(kSpec, share_.position(row));
  }

  // Where gates and ups alternate, the lanes with gates finish a fragment's upper half, and the others its
  // lower one.
  MOIETY_DEVICE int own_column() const {
    return gates_alternate(kSpec) ? lane_ / 8 + lane_ / 4 % 2 * 4 : lane_ / 4;
  }

  // For the lane's `i`th token among 8.
  MOIETY_DEVICE GateAndUp gate_and_up(const float (&sums)[kRowFragments][4], int strip, int i) const {
    if constexpr (gates_alternate(kSpec)) {
      const bool has_gates = lane_ / 4 % 2 == 0;
      const float upper = sums[strip][i], lower = sums[strip][2 + i];
      const float other = __shfl_xor_sync(kAllLanes, has_gates ? lower : upper, 4);
      return has_gates ? GateAndUp{upper, other} : GateAndUp{other, lower};
    } else {
      constexpr int kUp = is_gated(kSpec.activation) ? kRowFragments / kBlocks : 0;
      return {sums[strip / 2][strip % 2 * 2 + i], sums[strip / 2 + kUp][strip % 2 * 2 + i]};
    }
  }

  // The swizzle puts the 8 vectors of each matrix that store_pieces reads in different banks.
  static MOIETY_DEVICE uint4& vector(Slice& slice, int strip, int column, int which) {
    return slice.vectors[strip][(2 * column + which) ^ (strip % 2 * 4 + strip / 2 % 2)];
  }

  // A piece is a strip by the 8 tokens of one vector. One transposing load gives each lane of a quad a row of
  // another piece, so that the quad's stores are adjacent.
  MOIETY_DEVICE void store_pieces(Slice& slice, int step, int first) const {
    const auto strip_of = [&](int i) { return first % kStrips + i % kStrips; };
    const auto vector_of = [&](int i) { return first / kStrips + i / kStrips; };
    const int source = lane_ / 2 % kQuad, own = lane_ % kQuad;
    const ptx::Fragment row = ptx::load_fragment<true>(
        shared_address(&vector(slice, strip_of(source), lane_ / 8 * 2 + lane_ % 2, vector_of(source))));

    const int token = share_.token(step) + StageScales::token_at(vector_of(own) * 8 + lane_ / kQuad);
    const i32 column = first_column(strip_of(own));
    char* const to = p_.out.address(kSpec.output, tile_.first_row + token, 0) + i64{column} * kElementBytes;
    if (token < tile_.rows && column < p_.columns)
      *reinterpret_cast<uint4*>(to) = {row.matrices[0], row.matrices[1], row.matrices[2], row.matrices[3]};
  }

  const GemmParams& p_;
  const Tile& tile_;
  const Share& share_;
  u32 lane_ = ptx::fresh_thread_index() % kWarpSize;
  u32 pairs_[2 * kWarpSteps][kStrips];  // of tokens
};

}  // namespace moiety::mma
