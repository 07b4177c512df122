/* Moiety's C ABI for the backward passes of the layer and the router. The operations are planned and run like
 * those of moiety/moiety.h. */
#ifndef MOIETY_BACKWARD_H_
#define MOIETY_BACKWARD_H_

#include "moiety/moiety.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The layer's backward pass: the gradients of sum(dout * fused_moe(...)) ---- */

/* Bit i stands for output i. */
typedef enum moiety_gradient {
  MOIETY_D_X = 1,
  MOIETY_D_W1 = 2,
  MOIETY_D_W2 = 4,
  MOIETY_D_WEIGHTS = 8,
  MOIETY_D_BIAS1 = 16,
  MOIETY_D_BIAS2 = 32,
  MOIETY_D_ALL = 63,      /* but for the adapters' */
  MOIETY_D_LORA1 = 0xfc0, /* a and b of d_lora1, d_gate_lora1 and d_up_lora1 */
  MOIETY_D_LORA2 = 0x3000 /* a and b of d_lora2 */
} moiety_gradient;

typedef struct moiety_lora_gradients {
  const moiety_tensor *a, *b;
} moiety_lora_gradients;

typedef struct moiety_fused_moe_backward_args {
  size_t size;
  const moiety_tensor* dout; /* [T,H] bfloat16, float16 or float32 */

  /* As they were in the forward call. */
  const moiety_tensor* x;
  moiety_weights w1, w2;
  const moiety_tensor* ids;
  const moiety_tensor* weights;
  const moiety_tensor* bias1;
  const moiety_tensor* bias2;
  const moiety_tensor* expert_map;
  int64_t first_expert;
  moiety_activation activation;
  const moiety_tensor* expert_activation;
  int32_t weight_on_input;

  const moiety_tensor* preactivation; /* as that call wrote it */

  /* Each has its operand's shape, and any float dtype and strides. Those that are NULL are not computed.
   * Quantized weights and absent biases have no gradient. */
  const moiety_tensor* d_x;
  const moiety_tensor* d_w1;
  const moiety_tensor* d_w2;
  const moiety_tensor* d_weights;
  const moiety_tensor* d_bias1;
  const moiety_tensor* d_bias2;

  /* moiety_gradient bits, for planning before the outputs exist. The gradients in `needs` that exist are
   * wanted even if NULL, which then stands for a dense tensor of the operand's dtype. For d_w1 or d_w2 in
   * `column_major`, that is the transpose of a dense [E,K,N]. moiety_plan_output gives a gradient that is not
   * computed 0 dimensions. */
  int32_t needs, column_major;

  /* Read when planning: */
  const char* dglu_tactic;
  const char* dx_tactic;
  const char* wgrad_tactic; /* for both weights */
  int32_t max_sms;          /* the most SMs to occupy; 0 for all */

  const moiety_projection *up,
      *down; /* as in the forward call: instead of w1 and bias1, and of w2 and bias2 */

  const moiety_tensor* adapters; /* as in the forward call */
  /* More outputs, like those above: for the three adapters that `up` may have, and for that of `down`. */
  moiety_lora_gradients d_lora1, d_gate_lora1, d_up_lora1, d_lora2;

  int64_t accumulate; /* MOIETY_D_W1, MOIETY_D_W2 or both: that gradient is added to what its output holds */
} moiety_fused_moe_backward_args;

MOIETY_API moiety_status moiety_fused_moe_backward_plan(const moiety_fused_moe_backward_args* args,
                                                        moiety_plan** plan);
MOIETY_API moiety_status moiety_fused_moe_backward_run(const moiety_plan* plan,
                                                       const moiety_fused_moe_backward_args* args,
                                                       moiety_launch launch);

/* ---- The router's backward pass: the gradient of sum(d_weights * weights), with the ids held fixed ---- */

typedef struct moiety_route_backward_args {
  size_t size;
  const moiety_tensor* d_weights; /* [T,k] bfloat16, float16 or float32 */
  const moiety_tensor* logits;    /* [T,E] */
  const moiety_tensor* ids;       /* [T,k] int32 or int64; a slot whose id is outside [0,E) takes no part */
  moiety_router router;           /* only its score, unnormalized and scale are read */
  const moiety_tensor* d_logits;  /* [T,E] in logits' dtype */
  int32_t max_sms;                /* the most SMs to occupy; 0 for all; read when planning */
} moiety_route_backward_args;

MOIETY_API moiety_status moiety_route_backward_plan(const moiety_route_backward_args* args,
                                                    moiety_plan** plan);
MOIETY_API moiety_status moiety_route_backward_run(const moiety_plan* plan,
                                                   const moiety_route_backward_args* args,
                                                   moiety_launch launch);

/* ---- Grouped sum: out[e] = the sum of the rows of group e, which is a bias's gradient ---- */

typedef struct moiety_grouped_sum_args {
  size_t size;
  const moiety_tensor* y;       /* [M,N] bfloat16, float16 or float32 */
  const moiety_tensor* offsets; /* [E] int32 or int64: where each group's rows end */
  const moiety_tensor* out;     /* [E,N]; by default float32 */
  int32_t max_sms;              /* the most SMs to occupy; 0 for all; read when planning */
} moiety_grouped_sum_args;

MOIETY_API moiety_status moiety_grouped_sum_plan(const moiety_grouped_sum_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_grouped_sum_run(const moiety_plan* plan, const moiety_grouped_sum_args* args,
                                                moiety_launch launch);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_BACKWARD_H_ */
