// From a group's products to a unit's outputs.
#pragma once

#include "kernels/moe/small_batch/ring.cuh"

namespace moiety::small_batch {

// What one group's products still need, for a lane's two rows. It is read before they are waited for.
struct RowTerms {
  static constexpr bool kHasBiases = !kUp && kSpec.bias != DType::none;
  static constexpr bool kVary = kSpec.form.row_factors || kHasBiases;

  float factors[2] = {1, 1};
  float biases[2] = {-0.0F, -0.0F};  // the down GEMM's count once for each slot, and are weighted with it

  RowTerms() = default;

  MOIETY_DEVICE RowTerms(const GemmParams& p, Piece piece) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      [[maybe_unused]] const i32 row = own_row(p, piece, half);
      if (kSpec.form.row_factors) factors[half] = RowScales(p.w_scales, piece.expert(), row).factor();
      if (kHasBiases && piece.ends != Ends::nothing)
        biases[half] = p.bias.load(kSpec.bias, piece.expert(), row);
    }
  }

  // The rest of sum_factor. The warp has its expert's Bounds::Header already, so only a NaN costs a load.
  MOIETY_DEVICE void apply_bounds(const GemmParams& p, Piece piece, float unit, bool any_nan) {
    factors[0] *= unit, factors[1] *= unit;
    if (!any_nan) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (p.w_scales.bounds.has_nan(piece.expert(), own_row(p, piece, half)))
        factors[half] = float_of(kFloatNan);
    }
  }

 private:
  static MOIETY_DEVICE i32 own_row(const GemmParams& p, Piece piece, int half) {
    return lesser(weight_row(p, piece, Sums::row(2 * half)), p.n - 1);
  }
};

MOIETY_DEVICE bool is_output(const SmallBatchParams& params, Piece piece, int i) {
  return Sums::token(i) < params.slots.tokens && Sums::row(i) < piece.columns;
}

MOIETY_DEVICE i32 column_of(Piece piece, int i) {
  return piece.first_column + static_cast<i32>(Sums::row(i));
}

// `piece` is any of the unit's.
MOIETY_DEVICE void store_unit(const SmallBatchParams& params, Piece piece, Sums sums) {
  const GemmParams& p = params.gemm;
  if (!kUp && params.addend_type != DType::none) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_output(params, piece, i))
        sums.values[i] += params.addend.load(params.addend_type, Sums::token(i), column_of(piece, i));
    }
  }
#pragma unroll
  for (int i = 0; i < (kGated ? 2 : 4); ++i) {
    if constexpr (kUp) {
      const int slot = table().slot_in_group[piece.group][Sums::token(i)];
      if (slot == Table::kNoSlot || !is_output(params, piece, i)) continue;
      const EpilogueColumn terms = load_column(kSpec, p, piece.expert(), column_of(piece, i));
      store_output(kSpec, p, slot, column_of(piece, i),
                   finish(kSpec, p, terms, slot, sums.values[i], sums.values[i | 2]));
    } else if (is_output(params, piece, i)) {
      store_output(kSpec, p, Sums::token(i), column_of(piece, i), sums.values[i]);
    }
  }
}

// A warp's sums. It stores the units that lie within its run as it goes.
struct Totals {
  Sums present = {};
  Sums inherited = {};                // of a unit that an earlier warp began, once it has ended
  bool inherits = false;              // the present unit is such a one
  Piece last = {.ends = Ends::unit};  // of the run

  MOIETY_DEVICE void add(const SmallBatchParams& params, const Sums& products, const RowTerms& terms,
                         Piece piece) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slot = table().slot_in_group[piece.group][Sums::token(i)];
      const float value = products.values[i] * terms.factors[i / 2] + terms.biases[i / 2];
      if (slot != Table::kNoSlot) present.values[i] += table().weight_of_slot[slot] * value;
    }
    if (piece.ends != Ends::unit) return;
    if (inherits) {
      inherited = present;
    } else {
      store_unit(params, piece, present);
    }
    present = {};
    inherits = false;
  }

  // Called by the whole block. A warp that began a unit and did not end it adds the later warps' sums.
  MOIETY_DEVICE void finish(const SmallBatchParams& params, const Ring& ring) const {
    const u32 warp = warp_index(), lane = own_lane();
    ring.mailbox() = inherits ? present : inherited;
    if (lane == 0) table().passes_on[warp] = inherits;
    __syncthreads();
    if (inherits || last.ends == Ends::unit) return;

    const bool stops = lane > warp && (lane >= blockDim.x / kWarpSize || !table().passes_on[lane]);
    const int end = __ffs(static_cast<int>(__ballot_sync(kAllLanes, stops)));
    Sums sums = present;
#pragma unroll 4
    for (int later = static_cast<int>(warp) + 1; later < end; ++later)
      sums = sums + Ring(params, later).mailbox();
    store_unit(params, last, sums);
  }
};

}  // namespace moiety::small_batch
