// See common/steps/dglu_squares.h. A thread copies its three patches to shared memory, so that all are in
// flight at once, and differentiates them there, a row at a time. The block then quantizes one after another.
#include "kernels/device/groups.cuh"
#include "kernels/gemm/gates_and_ups.cuh"
#include "kernels/gemm/row_cursor.cuh"
#include "kernels/gemm/row_sums.cuh"
#include "kernels/quant/squares.cuh"

namespace moiety::squares {

using operand_tile::GradientVectors;
using operand_tile::Preactivation;

constexpr Spec kActivations{kSpec.output, true, Scaling::absent, Scaling::square};
constexpr Spec kDz{kSpec.output, true, kDglu.straight, Scaling::line};

// The sums become the activations, and the two halves of z those of dz.
enum Slot : u8 { kSums, kFirstHalf };

// Only the thread itself reads it.
MOIETY_DEVICE uint4& own(int slot, int row) {
  return reinterpret_cast<uint4*>(
      shared().lines)[(slot * kPatch + row) * kThreads + ptx::fresh_thread_index()];
}

// Where a thread's patches lie.
struct Corner {
  i32 row, rows;  // of the band, from `row` on
  i32 column;
  GateRows halves;

  MOIETY_DEVICE Corner(const GemmParams& p, const Band& band, i32 first_column)
      : row(band.first_row + ptx::fresh_thread_index() / kPatches * kPatch),
        rows(band.first_row + band.rows - row),
        column(first_column + ptx::fresh_thread_index() % kPatches * kPatch),
        halves(Preactivation::starts(column, p.columns)) {}
};

MOIETY_DEVICE void load(const GemmParams& p, const Corner& corner) {
  RowCursor<kDgluSums, 1> sums(p.x, corner.row, corner.column);
  RowCursor<kSpec.preactivation, 1> z(p.preactivation, corner.row, corner.halves.gate);
#pragma unroll
  for (int row = 0; row < kPatch; ++row, sums.advance(), z.advance()) {
    ptx::copy_vector(shared_address(&own(kSums, row)), sums.at(), row >= corner.rows);
#pragma unroll
    for (int half = 0; half < Preactivation::kVectors; ++half) {
      ptx::copy_vector(shared_address(&own(kFirstHalf + half, row)),
                       z.at(half * (corner.halves.up - corner.halves.gate)), row >= corner.rows);
    }
  }
}

template <bool kIsPlain>
MOIETY_DEVICE void differentiate_rows(const GemmParams& p, const EpilogueColumn& terms, const Corner& corner,
                                      float own_scale) {
#pragma unroll 2
  for (int row = 0; row < kPatch; ++row) {
    Elements<kDgluSums, kPatch> sums;
    Preactivation z;
    sums.set(0, own(kSums, row));
#pragma unroll
    for (int half = 0; half < Preactivation::kVectors; ++half)
      z.vectors[half].set(0, own(kFirstHalf + half, row));
    const float scale = __shfl_sync(kAllLanes, own_scale, lane_index() / kPatches * kPatches + row);
    const auto gradients = GradientVectors::of(p, terms, scale, sums, z, kIsPlain);

    const bool exists = row < corner.rows;  // any other stays 0
    if (exists) {
      own(kSums, row) = gradients.kept_activation.vector(0);
#pragma unroll
      for (int half = 0; half < Preactivation::kVectors; ++half)
        own(kFirstHalf + half, row) = gradients.input.vectors[half].vector(0);
      if constexpr (kDglu.writes_dz) gradients.input.store(p.out, corner.row + row, corner.halves);
    }
    store_row_sum<kPatches>(kSpec, p, exists, corner.row + row, corner.column / kSide, gradients.row_sum);
  }
}

template <Spec kImages>
MOIETY_DEVICE void quantize(int slot, const Params& images, const Band& band, i32 first_column) {
  Patch<kImages> patch(images, 0, band, first_column);
#pragma unroll
  for (int row = 0; row < kPatch; ++row) patch[row] = reinterpret_cast<const Eight&>(own(slot, row));
  patch.store(images, band);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    moiety_dglu_squares(const __grid_constant__ DgluParams args) {
  const GemmParams& p = args.gemm;
  const u32 across = p.columns / kSide, tasks = most_bands(p.rows, p.groups) * across;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Band band = find_band(p.grouping(), static_cast<i32>(task / across));
    if (band.group >= p.groups) continue;
    const auto first_column = static_cast<i32>(task % across) * kSide;
    const Corner corner(p, band, first_column);
    load(p, corner);
    const int own_row = lane_index() % kPatch;  // whose scale this lane holds
    const float scale = own_row < corner.rows ? row_scale_of(kSpec, p, corner.row + own_row) : 0;
    const EpilogueColumn terms = load_column(kSpec, p, band.group, 0);
    ptx::wait_for_copies();
    if (is_plain_swiglu(kSpec.gradient.activation, parameters_of(kSpec, p, terms))) {
      differentiate_rows<true>(p, terms, corner, scale);
    } else {
      differentiate_rows<false>(p, terms, corner, scale);
    }

    quantize<kActivations>(kSums, {.columns = p.columns, .turned = args.turned_activations}, band,
                           first_column);
    const Params dz{.columns = Preactivation::kVectors * p.columns,
                    .straight = args.straight_dz,
                    .turned = args.turned_dz};
    const GateRows halves = Preactivation::starts(first_column, p.columns);
#pragma unroll 1
    for (int half = 0; half < Preactivation::kVectors; ++half)
      quantize<kDz>(kFirstHalf + half, dz, band, half == 0 ? halves.gate : halves.up);
    __syncthreads();  // before the next copies land on the turned lines
  }
}

}  // namespace moiety::squares
