/* A whole Mixture-of-Experts layer as one object: router, experts and shared expert, with their weights bound
 * once. The conventions are those of moiety.h.
 *
 * E experts here and G in the whole model, S the shared expert's width. */
#ifndef MOIETY_LAYER_H_
#define MOIETY_LAYER_H_

#include "moiety/moiety.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Shards. The outputs of a layer's shards sum to its own ---- */

/* One of `count` shards. All zeros means that there is no sharding of this kind. */
typedef struct moiety_rank {
  int64_t index, count;
} moiety_rank;

typedef struct moiety_range {
  int64_t first, end;
} moiety_range;

/* Expert parallelism: a rank's even share of the experts. */
MOIETY_API moiety_status moiety_slice_experts(int64_t experts, moiety_rank rank, moiety_range* range);

typedef struct moiety_width_slice {
  moiety_range columns; /* of w2 */
  moiety_range rows[2]; /* of w1 and bias1, one after the other; the second is empty unless it is needed */
} moiety_width_slice;

/* Tensor parallelism: a rank's share of a width I or S, as weights of the same gate layout. Cuts fall on
 * multiples of 8 columns, or of 32 with MOIETY_INTERLEAVED32, and of `multiple` unless it is 0. So a share
 * may be empty. */
MOIETY_API moiety_status moiety_slice_width(int64_t width, const moiety_activation* activation,
                                            moiety_rank rank, int64_t multiple, moiety_width_slice* slice);

/* ---- The layer ---- */

/* Adds sigmoid(x . gate) * (w2 @ activation(w1 @ x + bias1) + bias2) to every token. */
typedef struct moiety_shared_expert {
  const moiety_tensor* w1;                             /* [2S,H], or [S,H] with an ungated activation */
  const moiety_tensor* w2;                             /* [H,S] */
  const moiety_tensor* bias1;                          /* [2S] or [S] */
  const moiety_tensor* bias2;                          /* [H] */
  const moiety_tensor* gate;                           /* [H]; without it the factor is 1 */
  const moiety_quantized *quantized_w1, *quantized_w2; /* of one expert, instead of w1 and w2 */
} moiety_shared_expert;

typedef struct moiety_layer_config {
  size_t size;
  /* As in moiety_fused_moe_args. Every matrix that is not quantized has `dtype`. router_weight and the
   * shared gate may also be float32. */
  moiety_weights w1, w2;
  const moiety_tensor* bias1;
  const moiety_tensor* bias2;
  moiety_activation activation;
  const moiety_tensor* expert_activation;
  int32_t weight_on_input;

  moiety_router router;
  const moiety_tensor* router_weight;  /* [G,H]: logits = x @ router_weight.T + router_bias, in float32 */
  const moiety_tensor* router_bias;    /* [G] */
  const moiety_tensor* selection_bias; /* [G]: the bias of moiety_route_args */
  /* G. By default the length of router_weight, selection_bias or expert_map, or else first_expert + E. */
  int64_t num_experts;

  moiety_shared_expert shared;

  int64_t first_expert;
  const moiety_tensor* expert_map; /* [G] */
  moiety_rank expert_parallel;     /* only rank 0 adds the shared expert */
  moiety_rank tensor_parallel;     /* the weights are this rank's slices; only rank 0 adds either bias2 */

  size_t max_workspace_bytes; /* tokens are taken in chunks to stay within it; 0 means no cap */
  int32_t max_sms;            /* the most SMs to occupy; 0 for all */
  int32_t batch_invariant;    /* a token's bits do not depend on its batch */
  moiety_dtype dtype;         /* of x. By default that of those matrices, or if there are none bfloat16 */

  /* Static scales for the routed experts, as in moiety_fused_moe_args. One on the host is read only here. */
  const moiety_tensor* x_scale;
  const moiety_tensor* hidden_scale;
  int32_t fast_accumulation;

  const moiety_projection *up, *down; /* as in moiety_fused_moe_args */
  /* Instead of the matrices and biases of `shared`, with their shapes: there is no axis of experts. */
  const moiety_projection *shared_up, *shared_down;
} moiety_layer_config;

/* Immutable, so any number of threads may use it. It holds the addresses of its tensors, whose values it
 * reads at every run, shares the memory of its quantized weights, and needs nothing else that the config
 * points at. */
typedef struct moiety_layer moiety_layer;

MOIETY_API moiety_status moiety_layer_create(const moiety_layer_config* config, moiety_layer** layer);
MOIETY_API void moiety_layer_destroy(moiety_layer* layer);
/* G, or 0 for a null layer. */
MOIETY_API int64_t moiety_layer_num_experts(const moiety_layer* layer);

/* Compiles and loads what any call with up to `max_tokens` tokens needs, given a dense and aligned x and out,
 * and gives the most workspace that such a call takes. Zero dtypes mean x's for out and float32 for weights.
 */
MOIETY_API moiety_status moiety_layer_prepare(const moiety_layer* layer, int64_t max_tokens,
                                              moiety_dtype out_dtype, moiety_dtype weights_dtype,
                                              size_t* workspace_bytes);
/* Compiles what such calls need if they save, and what the backward pass through the layer's parts then does.
 * Its gradients are dense, and those of w1 and w2 may be added to float32. */
MOIETY_API moiety_status moiety_layer_prepare_backward(const moiety_layer* layer, int64_t max_tokens,
                                                       moiety_dtype weights_dtype);

/* Give logits, or ids and weights, or neither if the layer has a router_weight. */
typedef struct moiety_layer_args {
  size_t size;
  const moiety_layer* layer;
  const moiety_tensor* x;       /* [T,H] in the layer's dtype; or see x_scale */
  const moiety_tensor* logits;  /* [T,G] */
  const moiety_tensor* ids;     /* [T,k] int32 or int64 */
  const moiety_tensor* weights; /* [T,k] */
  const moiety_tensor* out;     /* [T,H]; by default in the layer's dtype. It may be x itself */
  /* x may be FP8 if only quantized weights read it: not a router_weight, and not a shared gate. It is
   * multiplied by this, as in moiety_fused_moe_args, or else by the layer's own x_scale. */
  const moiety_tensor* x_scale;

  /* With `save`, the call also writes what moiety/backward.h needs, and takes all its tokens at once. x
   * cannot be quantized. An output that the call has no part for stays NULL, and moiety_plan_output gives it
   * 0 dimensions. */
  const moiety_tensor* preactivation;        /* [T*k,2I] or [T*k,I] in x's dtype */
  const moiety_tensor* shared_preactivation; /* [T,2S] or [T,S] in x's dtype */
  const moiety_tensor* saved_gate;           /* [T,1] float32: the shared expert's factor */
  const moiety_tensor* saved_logits;         /* [T,G] float32, if the layer computes them */
  const moiety_tensor* saved_ids;            /* [T,k] int32, unless ids are given */
  const moiety_tensor* saved_weights;        /* [T,k] float32, likewise */
  int32_t save;

  const moiety_tensor* adapters; /* [T], as in moiety_fused_moe_args */
} moiety_layer_args;

/* Kernels are chosen for the number of tokens, so ask for the plan at every call: it is a look-up. */
MOIETY_API moiety_status moiety_layer_plan(const moiety_layer_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_layer_run(const moiety_plan* plan, const moiety_layer_args* args,
                                          moiety_launch launch);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_LAYER_H_ */
