// From a group's products to a unit's outputs.
#pragma once

#include "kernels/device/words.cuh"
#include "kernels/moe/small_batch/ring.cuh"

namespace moiety::small_batch {

// What the decoding of a piece needs of its expert's Bounds. Asking for it is apart from using it.
class PieceBounds {
 public:
  static constexpr bool kUnitVaries =
      kVariant.mixed || (Bounds::unit_varies(kRouted.input, kRouted.unit()) && !forgoes_folding(kRouted));
  static constexpr bool kMarksRows = Bounds::marks_rows(kRouted.unit()) || Bounds::marks_rows(kShared.unit());

  MOIETY_DEVICE PieceBounds(const SmallBatchParams& params, Piece piece, bool wanted)
      : shared_(piece.is_shared()) {
    if (!wanted) return;
    header_ = with_spec(shared_, [&](const GemmSpec& spec) {
      if (forgoes_folding(spec)) return Bounds::Header{};
      return piece.gemm(params).w_scales.bounds.header(spec.input, spec.unit(), piece.expert());
    });
  }

  MOIETY_DEVICE float unit() const {
    return with_spec(shared_, [&](const GemmSpec& spec) {
      return forgoes_folding(spec) ? 1 : Bounds::unit_for(spec.input, spec.unit(), header_);
    });
  }
  MOIETY_DEVICE bool any_nan() const { return header_.any_nan != 0; }

 private:
  bool shared_;
  Bounds::Header header_{};
};

// What one group's products still need, for a lane's two rows. It is read before they are waited for.
struct RowTerms {
  static MOIETY_DEVICE constexpr bool has_biases(const GemmSpec& spec) {
    return !kUp && spec.bias != DType::none;
  }
  static MOIETY_DEVICE constexpr bool vary() {
    return kRouted.form.row_factors || kShared.form.row_factors || has_biases(kRouted) || has_biases(kShared);
  }

  RowTerms() = default;

  // Each lane takes one row, and only starts its loads.
  MOIETY_DEVICE RowTerms(const SmallBatchParams& params, Piece piece) {
    const GemmParams& p = piece.gemm(params);
    const i32 row = own_row(p, piece);
    with_spec(piece.is_shared(), [&](const GemmSpec& spec) {
      if (spec.form.row_factors) factor_ = {p.w_scales, spec.form, piece.expert(), row};
      if (!has_biases(spec) || piece.ends == Ends::nothing) return;
      const void* const bias = p.bias.address(spec.bias, piece.expert(), row);
      bias_ = spec.bias == DType::fp32 ? *static_cast<const u32*>(bias) : *static_cast<const u16*>(bias);
    });
  }

  // Like sum_factor, and then the biases. The warp has its expert's Bounds::Header already, so only a NaN
  // costs a load. The down GEMM's biases count once for each slot, and are weighted with it.
  MOIETY_DEVICE Sums applied_to(Sums sums, const GemmParams& p, Piece piece, float unit, bool any_nan) const {
    float factor = unit, bias = -0.0F;
    with_spec(piece.is_shared(), [&](const GemmSpec& spec) {
      if (spec.form.row_factors) factor *= factor_.value(p.w_scales, spec.form);
      if (has_biases(spec) && piece.ends != Ends::nothing) bias = scale_of_bits(spec.bias, bias_);
    });
    if (any_nan && p.w_scales.bounds.has_nan(piece.expert(), own_row(p, piece))) factor = float_of(kFloatNan);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto of_row = [&](bool varies, float own) {
        return varies ? of_lane(own, Sums::row(2 * half)) : own;
      };
      const float row_factor = of_row(kHasFactors || PieceBounds::kMarksRows, factor);
      const float row_bias = of_row(has_biases(kRouted) || has_biases(kShared), bias);
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) sums.values[i] = sums.values[i] * row_factor + row_bias;
    }
    return sums;
  }

 private:
  static constexpr bool kHasFactors = kRouted.form.row_factors || kShared.form.row_factors;

  static MOIETY_DEVICE i32 own_row(const GemmParams& p, Piece piece) {
    return lesser(weight_row(p, piece, own_lane() % kRows), p.n - 1);
  }

  RowFactor factor_;
  u32 bias_ = 0;  // as it is stored
};

// The up GEMM reads its biases last of all, when nothing would cover a trip to memory.
MOIETY_DEVICE void prefetch_biases(const SmallBatchParams& params, Piece piece) {
  const GemmParams& p = piece.gemm(params);
  with_spec(piece.is_shared(), [&](const GemmSpec& spec) {
    const auto ask = [&](u32 row) {
      ptx::prefetch_line(
          p.bias.address(spec.bias, piece.expert(), lesser(weight_row(p, piece, row), p.n - 1)));
    };
    if (spec.bias != DType::none && piece.ends != Ends::nothing) ask(0), ask(kRows / 2);
  });
}

MOIETY_DEVICE bool is_output(const SmallBatchParams& params, Piece piece, int i) {
  return Sums::token(i) < params.slots.tokens && Sums::row(i) < piece.columns;
}

MOIETY_DEVICE i32 column_of(Piece piece, int i) {
  return piece.first_column + static_cast<i32>(Sums::row(i));
}

// The down adapter's part of a lane's sums, if `piece` ends a routed group.
MOIETY_DEVICE Sums adapter_products(const SmallBatchParams& params, Piece piece) {
  const GemmParams& p = params.gemms[0];
  const auto* const products = static_cast<const float*>(p.row_bias.data);
  Sums sums;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 slot = table().slot_in_group[piece.group][Sums::token(i)];
    const bool wanted = piece.ends != Ends::nothing && !piece.is_shared() && slot != Table::kNoSlot &&
                        Sums::row(i) < piece.columns;
    sums.values[i] = wanted ? products[slot * p.row_bias.row_stride + column_of(piece, i)] : 0;
  }
  return sums;
}

// The up adapter's product has yet to join these sums.
MOIETY_DEVICE void store_unfinished(const GemmParams& p, Piece piece, int slot, i32 column, GateAndUp sums) {
  const EpilogueColumn terms = load_column(kRouted, p, piece.expert(), column);
  const GateAndUp z = preactivate(kRouted, p, terms, slot, sums.gate, sums.up);
  p.preactivation.store(DType::fp32, slot, terms.weight_rows.gate, z.gate);
  if (kGated) p.preactivation.store(DType::fp32, slot, terms.weight_rows.up, z.up);
}

// `piece` is any of the unit's.
MOIETY_DEVICE void store_unit(const SmallBatchParams& params, Piece piece, Sums sums, OutputPlaces places) {
  const GemmParams& p = piece.gemm(params);
#pragma unroll
  for (int i = 0; i < (kGated ? 2 : 4); ++i) {
    if (!is_output(params, piece, i)) continue;
    if constexpr (!kStoresSlots) {
      params.out.store(kRouted.output, Sums::token(i), column_of(piece, i), sums.values[i]);
    } else if (const int slot = table().slot_in_group[piece.group][Sums::token(i)]; slot != Table::kNoSlot) {
      if (kVariant.adapted && !piece.is_shared()) {
        store_unfinished(p, piece, slot, column_of(piece, i), {sums.values[i], sums.values[i | 2]});
        continue;
      }
      const float value = !kUp ? sums.values[i] : with_spec(piece.is_shared(), [&](const GemmSpec& spec) {
        const EpilogueColumn terms = load_column(spec, p, piece.expert(), column_of(piece, i));
        return finish(spec, p, terms, slot, sums.values[i], sums.values[i | 2]);
      });
      p.out.store(kRouted.input, slot, places.of(params, piece, i, column_of(piece, i)), value);
    }
  }
}

// A warp's sums. It stores the units that lie within its run as it goes.
struct Totals {
  Sums present = {};
  Sums inherited = {};                // of a unit that an earlier warp began, once it has ended
  bool inherits = false;              // the present unit is such a one
  Piece last = {.ends = Ends::unit};  // of the run
  float gates[2] = {1, 1};            // the shared expert's weights, for the lane's two tokens
  OutputPlaces places;                // of the present unit

  // The up GEMM must have ended.
  MOIETY_DEVICE void load_gates(const SmallBatchParams& params) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      gates[i] = params.gate.factor(lesser(Sums::token(i), params.slots.tokens - 1));
  }

  MOIETY_DEVICE void add(const SmallBatchParams& params, const Sums& products, Piece piece) {
    constexpr bool kAddsAdapter = kVariant.adapted && !kUp;
    const Sums adapter = kAddsAdapter ? adapter_products(params, piece) : Sums{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slot = table().slot_in_group[piece.group][Sums::token(i)];
      float value = products.values[i];
      if (kAddsAdapter) value += adapter.values[i];
      if (slot == Table::kNoSlot) continue;
      const float weight = piece.is_shared() ? gates[i % 2] : table().weight_of_slot[slot];
      present.values[i] += !kUp && kStoresSlots ? value : weight * value;
    }
    if (piece.ends != Ends::unit) return;
    if (inherits) {
      inherited = present;
    } else {
      store_unit(params, piece, present, places);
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
    store_unit(params, last, sums, places);
  }
};

}  // namespace moiety::small_batch
