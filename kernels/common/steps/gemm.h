// The grouped GEMM that every family and the CPU compute. A Spec is compiled in; Params vary by call.
#pragma once

#include "kernels/common/activations/activation.h"
#include "kernels/common/formats/scales.h"
#include "kernels/common/steps/lora.h"

namespace moiety {

// Makes a GEMM the backward pass through an activation; its own is then the identity. With r = alpha * sum
// and z = beta * preactivation, out is the gradient in z of row_scale * r * activation(z). So when that is
// gated, out has twice the GEMM's columns.
struct GradientSpec {
  bool present;
  Activation activation;
  GateLayout layout;
  DType beta;             // `none` if absent
  bool keeps_activation;  // also writes row_scale * activation(z)
  bool sums_rows;         // also writes parts of each row's sum of r * activation(z)

  bool operator==(const GradientSpec&) const = default;
};

struct GemmSpec {
  DType input;  // of x, and of weights that are not quantized
  DType output;
  DType alpha, bias, row_bias, row_scale;  // `none` if absent
  Activation activation;
  GateLayout layout;
  bool gather;      // row r reads x's row `gather[r]`
  bool accumulate;  // add to out
  Storage x_storage, w_storage, out_storage;
  DType x_scale, expert_activation;  // `none` if absent
  DType codes;                       // of quantized weights, which a narrow x needs; otherwise `none`
  WeightForm form;                   // of quantized weights
  ScaleSpan x_scales;                // of a narrow x
  bool fast_accumulation;            // FP8 sums may stay in the tensor cores, which keep fewer bits
  bool requantizes;                  // once rounded to `output`, a GLU's result is stored as e4m3 in blocks
  // The activation's input, with a column for each row of the weights. A gradient reads it, and any other
  // GEMM writes it. `none` if absent. `out_storage` holds for it too, and for a gradient's kept activation.
  DType preactivation;
  GradientSpec gradient;
  bool up_from_counts;  // it is a layer's up GEMM though it does not gather, and its counts precede the layer
  bool joins_shared;    // the launch also multiplies for a shared expert; see GemmParams::shared
  // Its product joins the sums before the epilogue. Its LoraParams are the GEMM's second argument.
  LoraSpec lora;
  // The quantized weights lie as [k, n], as they do for dy @ w. `w_storage`, GemmParams::w and its scales
  // describe them as they lie.
  bool transposed;
  bool x_zipped;  // it is FP8, and 4-bit weights are decoded to FP8 for it; see packed::zipped_column

  MOIETY_INLINE constexpr bool is_up() const { return gather || up_from_counts; }
  MOIETY_INLINE constexpr packed::Unit unit() const { return {codes, form}; }
  MOIETY_INLINE constexpr DType weights() const { return codes != DType::none ? codes : input; }
  MOIETY_INLINE constexpr bool is_block_scaled() const { return x_scales == ScaleSpan::micro; }
  bool operator==(const GemmSpec&) const = default;
};

// See SortParams::tickets.
constexpr u32 kSortTickets = 2;

struct GemmParams {
  Matrix x;
  const i32* gather;
  Experts w;
  GroupSource offsets;
  Matrix out;

  Vector alpha;      // by expert; if its data is null, `host_alpha` serves all
  float host_alpha;  // used only if the spec has an alpha
  Matrix bias;       // [groups, n]
  Matrix row_bias;   // [rows, n]
  Vector row_scale;
  ActivationParams activation;
  Vector x_scale;            // by row of out; it scales the sums, as alpha does
  Matrix expert_activation;  // [groups, 3]: each one's ActivationParams, instead of `activation`

  i32 rows, groups;
  i32 n, k;     // of one weight matrix; k may be 0
  i32 columns;  // of out: n, or n / 2 when gated

  // Write 0 to the rows past the last offset. Otherwise they are left alone.
  bool zero_tail;
  // GPU: the preceding launch on the stream is Moiety's own and produces nothing read here except x, so the
  // weights can start loading before it ends.
  bool only_x_pending;
  // GPU: a zeroed word through which blocks share out the tiles. If null they take turns.
  u32* tile_counter;
  // GPU: null, or a zeroed word for each group, shared by an up GEMM and the next launch, whose x is
  // its out. The second may then start on a group before the first has ended; see wgmma/handover.cuh.
  u32* progress;

  // Read only if the spec has codes.
  WeightScales w_scales;
  InputScales x_scales;  // by row of x

  // The groups go on from those of another launch.
  bool continues;
  // If positive, `offsets` holds counts; see Groups. It goes with neither `continues` nor `zero_tail`.
  i32 capacity;

  Matrix preactivation;  // `zero_tail` covers it if it is written
  // Read only by a gradient. Its `columns` are n, whatever out's are.
  Vector beta;  // like alpha
  float host_beta;
  Matrix kept_activation;  // [rows, n] in out's type
  Matrix row_sums;         // float32 [rows, GemmStep::row_sum_parts()]; written up to the last offset

  // Read only if the spec requantizes.
  InputScales out_scale;  // a static one, if present
  Matrix out_scales;      // float32, written for each row and block

  // Of an ungated GEMM: the columns before this are left out. It is a multiple of every tile's width.
  i32 first_column;
  // GPU: null, or kSortTickets words to zero for a sort that follows.
  u32* tickets;
  // On the host, if the spec joins a shared expert: its GEMM, of the same spec and with one group. Its rows
  // are neither gathered nor scaled. Its tiles come first, and are drawn from this GEMM's counter.
  const GemmParams* shared;
  // Of a block-scaled x whose scales are e4m3: null, or a factor of each of its rows.
  const float* x_factors;

  MOIETY_INLINE i32 row_of_x(const GemmSpec& spec, i32 row) const {
    return spec.gather && (!spec.joins_shared || gather != nullptr) ? gather[row] : row;
  }
  MOIETY_INLINE i32 stored_rows(const GemmSpec& spec) const { return spec.transposed ? k : n; }
  MOIETY_INLINE i32 stored_columns(const GemmSpec& spec) const { return spec.transposed ? n : k; }
  MOIETY_INLINE Groups grouping() const { return {offsets, groups, rows, continues, capacity}; }
};

}  // namespace moiety
