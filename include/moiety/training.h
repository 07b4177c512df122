/* Moiety's C ABI for backward passes. The operations are planned and run like those of moiety/moiety.h. */
#ifndef MOIETY_TRAINING_H_
#define MOIETY_TRAINING_H_

#include "moiety/moiety.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- dGLU: the backward pass through a grouped GEMM and the activation before it ----
 * For the rows of group e, r = alpha_e * dy @ w[e] and z = beta_e * preactivation. Then d_preactivation is
 * the gradient in z of sum(row_scale * r * activation(z)). Rows past the last offset are 0 in every output.
 */

typedef struct moiety_grouped_dglu_args {
  size_t size;
  const moiety_tensor* dy;            /* [M,H] bfloat16, float16 or float32; or see dy_scale */
  moiety_weights w;                   /* [E,H,I], as in the forward pass */
  const moiety_tensor* offsets;       /* [E] int32 or int64: where each group's rows end */
  const moiety_tensor* preactivation; /* [M,2I], or [M,I] with an ungated activation */
  /* Shaped like the preactivation. In dy's dtype, or bfloat16 if dy is quantized. */
  const moiety_tensor* d_preactivation;
  /* These two are float32, and are not computed if NULL. */
  const moiety_tensor* d_row_scale; /* [M]: each row's sum of r * activation(z) */
  const moiety_tensor* d_bias;      /* [E,2I] or [E,I]: each group's column sums of d_preactivation */
  const moiety_tensor* row_scale;   /* [M] */
  const moiety_tensor* alpha;       /* 1 or E values, on dy's device or on the host */
  const moiety_tensor* beta;        /* likewise */
  /* dy may be FP8 or FP4, with the scales that a grouped GEMM's x would have. It is decoded to bfloat16,
   * which must then be the dtype of weights that are not quantized. */
  const moiety_tensor* dy_scale;
  moiety_activation activation; /* SwiGLU by default */
  const char* tactic;           /* a name from moiety_plan_explain; read when planning */
  int32_t max_sms;              /* the most SMs to occupy; 0 for all; read when planning */
  int32_t all_outputs;          /* all three are wanted even if NULL, as they may be when planning */
} moiety_grouped_dglu_args;

MOIETY_API moiety_status moiety_grouped_dglu_plan(const moiety_grouped_dglu_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_grouped_dglu_run(const moiety_plan* plan,
                                                 const moiety_grouped_dglu_args* args, moiety_launch launch);

/* ---- wgrad: out[e] = dy[rows of e].T @ x[rows of e]. An empty group's is 0 ---- */

typedef struct moiety_grouped_wgrad_args {
  size_t size;
  const moiety_tensor* dy;            /* [M,N] bfloat16, float16 or float32; or see dy_scale */
  const moiety_tensor* x;             /* [M,K] in the same dtype; or see x_scale */
  const moiety_tensor* offsets;       /* [E] int32 or int64: where each group's rows end */
  const moiety_tensor* out;           /* [E,N,K] with any strides */
  const moiety_experts* separate_out; /* instead of out */
  /* Either operand may be FP8 or FP4, with the scales that a grouped GEMM's x would have, or column-wise
   * ones. It is decoded to bfloat16, which must then be the dtype of an operand that is not quantized. */
  const moiety_tensor* dy_scale;
  const moiety_tensor* x_scale;
  /* The layout of both scales, as in moiety_mxfp8_args. They are flat if and only if one of these is set. */
  int32_t columnwise, swizzled;
  moiety_dtype out_dtype; /* default: out's, or else dy's, or bfloat16 if dy is quantized */
  int32_t accumulate;     /* add to out */
  const char* tactic;     /* a name from moiety_plan_explain; read when planning */
  int32_t max_sms;        /* the most SMs to occupy; 0 for all; read when planning */

  int64_t precision; /* MOIETY_PRECISION_FP8 allows two 16-bit operands to be quantized along their rows */
} moiety_grouped_wgrad_args;

MOIETY_API moiety_status moiety_grouped_wgrad_plan(const moiety_grouped_wgrad_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_grouped_wgrad_run(const moiety_plan* plan,
                                                  const moiety_grouped_wgrad_args* args,
                                                  moiety_launch launch);

/* ---- FP8 copy: 16-bit weights as MOIETY_PRECISION_FP8 quantizes them, for both passes ----
 * Calls take it in moiety_projection, for as long as the weights keep their values. Its layout is the
 * device's own, and may change between releases. It is empty if those calls would not use FP8. */

typedef struct moiety_fp8_copy_args {
  size_t size;
  moiety_weights w; /* [E,N,K] bfloat16 or float16, with contiguous rows or columns */
  const moiety_tensor*
      out;         /* dense uint8 on a 32-byte boundary, of the shape that moiety_plan_output gives */
  int32_t max_sms; /* the most SMs to occupy; 0 for all; read when planning */
} moiety_fp8_copy_args;

MOIETY_API moiety_status moiety_fp8_copy_plan(const moiety_fp8_copy_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_fp8_copy_run(const moiety_plan* plan, const moiety_fp8_copy_args* args,
                                             moiety_launch launch);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_TRAINING_H_ */
