// The grouped GEMM that every family and the CPU compute. A Spec is compiled in; Params vary by call.
#pragma once

#include "kernels/common/activation.h"
#include "kernels/common/scales.h"

namespace moiety {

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

  MOIETY_INLINE constexpr packed::Unit unit() const { return {codes, form}; }
  MOIETY_INLINE constexpr DType weights() const { return codes != DType::none ? codes : input; }
  bool operator==(const GemmSpec&) const = default;
};

struct GemmParams {
  Matrix x;
  const i32* gather;
  Experts w;
  IndexVector offsets;  // each is clamped into [previous end, rows]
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

  // Read only if the spec has codes.
  WeightScales w_scales;
  InputScales x_scales;  // by row of x

  // Read only if the spec requantizes.
  InputScales out_scale;  // a static one, if present
  Matrix out_scales;      // float32, written for each row and block
};

}  // namespace moiety
