/* Moiety's C ABI.
 *
 * Every operation has an argument struct and two functions. `plan` checks the arguments, selects kernels,
 * compiles what is missing and loads it. `run` never compiles, allocates or synchronises, and may be captured
 * in a CUDA graph. A plan serves any later arguments that differ only in their data or have fewer rows, from
 * any number of threads and streams at once, each call with a workspace of its own.
 *
 * Zero-initialise an argument struct and set `size` to its sizeof: zero means "absent" or "default" in every
 * field. Later releases only append fields, and take those that a caller's struct lacks for zero. So a
 * program keeps working with a newer library, without being built again. A struct with no `size` never
 * changes.
 *
 * T tokens, E experts, k top-k, H hidden width, I expert width, M rows in all. */
#ifndef MOIETY_MOIETY_H_
#define MOIETY_MOIETY_H_

#include <stddef.h>
#include <stdint.h>

#define MOIETY_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum moiety_status {
  MOIETY_OK = 0,
  MOIETY_BAD_VALUE = 1,     /* a wrong shape, device, offset or setting; nothing was launched */
  MOIETY_BAD_TYPE = 2,      /* a wrong dtype; nothing was launched */
  MOIETY_UNAVAILABLE = 3,   /* no driver, no NVRTC, or a build without CUDA */
  MOIETY_OUT_OF_MEMORY = 4, /* on the host or the device */
  MOIETY_FAILED = 5,        /* the driver or the compiler reported an error */
  MOIETY_INTERRUPTED = 6    /* by the interrupt check; the outputs may be partly written */
} moiety_status;

/* Why this thread's latest failing call failed. Valid until its next failing call. */
MOIETY_API const char* moiety_last_error(void);

/* A thread that computes on the CPU calls `check` about five times a second. Nonzero ends its call with
 * MOIETY_INTERRUPTED. There is one check for the process; NULL, the default, means none. */
MOIETY_API void moiety_set_interrupt_check(int32_t (*check)(void));

/* "major.minor.patch" */
MOIETY_API const char* moiety_version(void);

/* ---- Tensors: laid out like DLPack's, so a DLTensor* may be cast to a moiety_tensor* ---- */

enum { MOIETY_CPU = 1, MOIETY_CUDA = 2, MOIETY_CUDA_HOST = 3, MOIETY_CUDA_MANAGED = 13 };
enum { MOIETY_INT = 0, MOIETY_UINT = 1, MOIETY_FLOAT = 2, MOIETY_BFLOAT = 4 };
/* FP4 comes in pairs: 4 bits and 2 lanes. */
enum { MOIETY_FLOAT8_E4M3 = 10, MOIETY_FLOAT8_E5M2 = 12, MOIETY_FLOAT8_E8M0 = 14, MOIETY_FLOAT4_E2M1 = 17 };

typedef struct moiety_device {
  int32_t type; /* pinned host memory counts as the CPU's, managed memory as its GPU's */
  int32_t index;
} moiety_device;

typedef struct moiety_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* 1, but for FP4 */
} moiety_dtype;

typedef struct moiety_tensor {
  void* data;
  moiety_device device;
  int32_t ndim;
  moiety_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements; NULL means row-major and dense */
  uint64_t byte_offset;
} moiety_tensor;

/* ---- Expert weights ---- */

/* E separate [N,K] matrices, checked once. It holds their addresses, not their memory, and may be destroyed
 * as soon as the last `run` that names it has returned, even if that run was captured in a graph. */
typedef struct moiety_experts moiety_experts;

/* `like` gives the shape, strides, dtype and device of every matrix; `pointers` is a host array. */
MOIETY_API moiety_status moiety_experts_from_pointers(const moiety_tensor* like, void* const* pointers,
                                                      int32_t count, moiety_experts** experts);
/* The tensors must agree in all but their strides. */
MOIETY_API moiety_status moiety_experts_from_tensors(const moiety_tensor* tensors, int32_t count,
                                                     moiety_experts** experts);
MOIETY_API void moiety_experts_destroy(moiety_experts* experts);

/* From moiety/quantized.h. */
typedef struct moiety_quantized moiety_quantized;

/* Set exactly one. The first two are read in place at every run, with any strides, and have x's dtype or an
 * FP8 one. */
typedef struct moiety_weights {
  const moiety_tensor* stacked; /* [E,N,K] */
  const moiety_experts* separate;
  const moiety_quantized* quantized;
} moiety_weights;

/* To what the operands of a product may be quantized. It is a permission: a device or a batch that would gain
 * nothing computes more exactly. */
typedef enum moiety_precision {
  MOIETY_PRECISION_DEFAULT = 0, /* rows stay as they are, unless the weights are FP8 */
  MOIETY_PRECISION_FP8 = 1,     /* rows to FP8 or MXFP8, and 16-bit weights too, in both passes */
  MOIETY_PRECISION_FP4 = 2 /* to the weights' format, which must be MXFP4 or NVFP4 but in a shared expert */
} moiety_precision;

typedef struct moiety_optional_float {
  int32_t given;
  float value;
} moiety_optional_float;

/* A low-rank adapter: the weights become w[e] + scale * b[e] @ a[e], which is never formed. Each factor has
 * x's dtype or float32, and any strides. Its E may be 1, for one that all experts share. With a first axis of
 * L adapters, which all factors must then have, a call's `adapters` names each row's. */
typedef struct moiety_lora {
  const moiety_tensor* a;      /* [E,r,K] or [L,E,r,K], with r from 1 to 256 */
  const moiety_tensor* b;      /* [E,N,r] or [L,E,N,r] */
  moiety_optional_float scale; /* 1 by default */
} moiety_lora;

/* All that belongs to one product x @ w[e].T + bias[e]. An argument struct takes either a pointer to this, or
 * for short its parts as fields of its own, such as `w1` and `bias1`. New parts are added only here. */
typedef struct moiety_projection {
  size_t size;
  moiety_weights w;                 /* [E,N,K] */
  const moiety_tensor* bias;        /* [E,N] */
  const moiety_tensor* input_scale; /* see `x_scale` in moiety_grouped_gemm_args */
  int32_t fast_accumulation;
  int64_t precision; /* a moiety_precision */
  /* Not with a quantized x, in a shared expert, or in moiety_batched_moe_args. */
  moiety_lora lora;
  moiety_lora gate_lora,
      up_lora; /* instead, before a gated activation: either or both, each with half of N */
  /* With MOIETY_PRECISION_FP8: what moiety_fp8_copy_run has made of w's present values. The call then need
   * not quantize them. Not in moiety_batched_moe_args. */
  const moiety_tensor* fp8_copy;
} moiety_projection;

/* ---- Activations ---- */

typedef enum moiety_activation_kind {
  MOIETY_ACTIVATION_DEFAULT = 0, /* identity in a grouped GEMM, SwiGLU in a layer */
  MOIETY_IDENTITY = 1,
  MOIETY_RELU = 2,
  MOIETY_RELU2 = 3,
  MOIETY_GELU = 4,
  MOIETY_GELU_TANH = 5,
  MOIETY_SILU = 6,
  /* Gated: two weight rows, g and u, give one output column. Defaults follow each formula. */
  MOIETY_SWIGLU = 7,      /* g sigmoid(alpha g) (u + beta), g <= limit, |u| <= limit; 1, 0, no limit */
  MOIETY_SWIGLU_STEP = 8, /* min(silu(g), limit) clamp(u, -limit, limit); 7 */
  MOIETY_SITU = 9,        /* alpha tanh(g / alpha) sigmoid(g) beta tanh(u / beta); 4, 25 */
  MOIETY_GEGLU = 10,
  MOIETY_GEGLU_TANH = 11,
  MOIETY_REGLU = 12
} moiety_activation_kind;

/* The order of a gated weight's rows, and of its bias. */
typedef enum moiety_gate_layout {
  MOIETY_GATE_UP = 0,      /* all gates, then all ups */
  MOIETY_UP_GATE = 1,      /* all ups, then all gates */
  MOIETY_INTERLEAVED = 2,  /* gate, up, gate, up, ... */
  MOIETY_INTERLEAVED32 = 3 /* 32 gates, their 32 ups, ...; a last, shorter run likewise */
} moiety_gate_layout;

typedef struct moiety_activation {
  int32_t kind;   /* a moiety_activation_kind */
  int32_t layout; /* a moiety_gate_layout */
  moiety_optional_float alpha, beta, limit;
} moiety_activation;

/* Sets `kind` and `layout` from names such as "swiglu" and "gate_up", then checks the whole struct. */
MOIETY_API moiety_status moiety_activation_parse(const char* kind, const char* layout,
                                                 moiety_activation* activation);

/* ---- Plans ---- */

typedef struct moiety_plan moiety_plan;

/* Where a plan runs. The workspace is memory on the tensors' device, of any alignment and content. */
typedef struct moiety_launch {
  void* stream; /* a CUstream or cudaStream_t; unused on the CPU */
  void* workspace;
  size_t workspace_bytes;
} moiety_launch;

typedef struct moiety_output {
  moiety_dtype dtype;
  int32_t ndim;
  int64_t shape[4];
} moiety_output;

MOIETY_API size_t moiety_plan_workspace_bytes(const moiety_plan* plan);
/* The shape and dtype of each output, in the order of the argument struct. An output may be NULL when
 * planning, which stands for a dense, 16-byte aligned tensor of this description. */
MOIETY_API moiety_status moiety_plan_output(const moiety_plan* plan, int32_t index, moiety_output* output);
/* JSON, owned by the plan: the kernels in launch order, their tactics, the alternatives, and the workspace.
 * NULL on failure. */
MOIETY_API const char* moiety_plan_explain(const moiety_plan* plan);
MOIETY_API void moiety_plan_destroy(moiety_plan* plan);

/* ---- Grouped GEMM: the rows of group e become row_scale * activation(alpha_e * x @ w[e].T + bias) ---- */

typedef struct moiety_grouped_gemm_args {
  size_t size;
  const moiety_tensor* x;         /* [M,K] bfloat16, float16 or float32; or see x_scale */
  moiety_weights w;               /* [E,N,K] */
  const moiety_tensor* offsets;   /* [E] int32 or int64: where each group's rows end */
  const moiety_tensor* out;       /* [M,N], or [M,N/2] with a gated activation */
  const moiety_tensor* bias;      /* [E,N] */
  const moiety_tensor* row_bias;  /* [M,N], instead of bias */
  const moiety_tensor* alpha;     /* 1 or E values, on x's device or on the host */
  const moiety_tensor* row_scale; /* [M] */
  moiety_activation activation;
  moiety_dtype out_dtype; /* default: out's, or else x's, or bfloat16 if x is quantized */
  int32_t accumulate;     /* add to out */
  const char* tactic;     /* a name from moiety_plan_explain; read when planning */
  int32_t max_sms;        /* the most SMs to occupy; 0 for all; read when planning */
  /* With quantized weights, x may be FP8, or FP4 as [M,K/2] bytes, and is multiplied by: one float, which may
   * be on the host; floats [M] or [M,ceil(K/128)]; e8m0 for blocks of 32 or e4m3 for blocks of 16, as
   * [M,blocks] or flat and swizzled group by group. With FP8 weights and an x that is not quantized, it may
   * be one static value: every device then rounds x to e4m3 by it. */
  const moiety_tensor* x_scale;
  int32_t fast_accumulation; /* FP8 sums may stay in the tensor cores, which keep fewer bits than float32 */
  /* An optional second output, [M,N] in out's dtype: the activation's input, for moiety/training.h. It does
   * not go with `accumulate`. */
  const moiety_tensor* preactivation;
  int32_t keep_preactivation; /* it is wanted even if NULL, as it may be when planning */

  const moiety_projection* projection; /* instead of w, bias, x_scale and fast_accumulation */
  const moiety_tensor* adapters; /* [M] int32 or int64: each row's adapter. One outside [0,L) means none */
} moiety_grouped_gemm_args;

MOIETY_API moiety_status moiety_grouped_gemm_plan(const moiety_grouped_gemm_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_grouped_gemm_run(const moiety_plan* plan,
                                                 const moiety_grouped_gemm_args* args, moiety_launch launch);

/* ---- Route: each token's top_k experts, best first, and their weights ----
 * Experts rank by score + bias. Ties go to the lower id and NaN ranks lowest, so a token's ids are distinct
 * and valid whatever its logits hold. */

typedef enum moiety_score { MOIETY_SOFTMAX = 0, MOIETY_SIGMOID = 1, MOIETY_SQRT_SOFTPLUS = 2 } moiety_score;

/* From a name such as "sqrt_softplus". */
MOIETY_API moiety_status moiety_score_parse(const char* name, int32_t* score);

typedef struct moiety_router {
  int64_t top_k;        /* 1 to 64 */
  int32_t score;        /* a moiety_score */
  int32_t unnormalized; /* by default the chosen scores are divided by their sum + 1e-20 */
  /* Only the best `top_groups` of `groups` equal runs of experts are chosen from; both are 1 by default. A
   * group ranks by its best expert or, with a bias, by the sum of its best two. */
  int64_t groups, top_groups;
  moiety_optional_float scale; /* applied last */
} moiety_router;

typedef struct moiety_route_args {
  size_t size;
  const moiety_tensor* logits; /* [T,E] bfloat16, float16 or float32 */
  const moiety_tensor* bias;   /* [E]: it selects, and is no part of the weights */
  moiety_router router;
  const moiety_tensor* ids;     /* [T,k] int32 */
  const moiety_tensor* weights; /* [T,k] float32 */
  int32_t max_sms;              /* the most SMs to occupy; 0 for all; read when planning */
} moiety_route_args;

MOIETY_API moiety_status moiety_route_plan(const moiety_route_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_route_run(const moiety_plan* plan, const moiety_route_args* args,
                                          moiety_launch launch);

/* ---- The layer: out[t] = sum_j weights[t,j] * (w2[e] @ activation(w1[e] @ x[t] + bias1[e]) + bias2[e]) ----
 * e is ids[t,j] - first_expert, or expert_map[ids[t,j]]. A slot whose e is outside [0,E) adds nothing. */

typedef struct moiety_fused_moe_args {
  size_t size;
  const moiety_tensor* x;          /* [T,H] bfloat16, float16 or float32 */
  moiety_weights w1;               /* [E,2I,H], or [E,I,H] with an ungated activation */
  moiety_weights w2;               /* [E,H,I] */
  const moiety_tensor* ids;        /* [T,k] int32 or int64 */
  const moiety_tensor* weights;    /* [T,k] */
  const moiety_tensor* out;        /* [T,H]; by default in x's dtype. It may be x itself */
  const moiety_tensor* bias1;      /* [E,2I] or [E,I] */
  const moiety_tensor* bias2;      /* [E,H] */
  const moiety_tensor* expert_map; /* int32 or int64: global id to local, -1 for absent */
  int64_t first_expert;            /* 0 or more */
  moiety_activation activation;
  /* Read when planning: */
  size_t max_workspace_bytes; /* tokens are taken in chunks to stay within it; 0 means no cap */
  const char* up_tactic;
  const char* down_tactic;
  int32_t max_sms;         /* the most SMs to occupy; 0 for all */
  int32_t batch_invariant; /* a token's bits do not depend on its batch */

  /* [E,3]: each expert's alpha, beta and limit, in place of the activation's own. The values are not checked.
   */
  const moiety_tensor* expert_activation;
  int32_t weight_on_input; /* a slot's weight multiplies x[t], and not the expert's output */
  /* As in a grouped GEMM, for an FP8 x, and not swizzled. The activations then have w2's dtype, or out's
   * if w2 is quantized. */
  const moiety_tensor* x_scale;
  const moiety_tensor* hidden_scale; /* like a static x_scale, for the activations and an FP8 w2 */
  int32_t fast_accumulation;         /* as in a grouped GEMM */

  /* An optional second output, for moiety/backward.h. The call then takes all its tokens at once, and x
   * cannot be quantized. */
  const moiety_tensor* preactivation; /* [T*k,2I] or [T*k,I] in x's dtype */
  int32_t keep_preactivation;         /* it is wanted even if NULL, as it may be when planning */

  /* Instead of w1, bias1 and x_scale; and of w2, bias2 and hidden_scale. Neither goes with fast_accumulation.
   */
  const moiety_projection *up, *down;

  /* The whole model's, or 0. Planning then expects only a shard's share of the slots. All may still come. */
  int64_t num_experts;

  const moiety_tensor* adapters; /* [T] int32 or int64: each token's adapter. One outside [0,L) means none */
} moiety_fused_moe_args;

MOIETY_API moiety_status moiety_fused_moe_plan(const moiety_fused_moe_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_fused_moe_run(const moiety_plan* plan, const moiety_fused_moe_args* args,
                                              moiety_launch launch);

/* ---- The experts on rows that are already grouped, with room for C in each group ----
 * out[e,c] = w2[e] @ activation(w1[e] @ x[e,c] + bias1[e]) + bias2[e], for c < counts[e]. The other rows of x
 * may hold anything. Fields without a comment are as in moiety_fused_moe_args. */

typedef struct moiety_batched_moe_args {
  size_t size;
  const moiety_tensor* x; /* [E,C,H] bfloat16, float16, float32 or FP8 */
  moiety_weights w1, w2;
  const moiety_tensor* counts; /* [E] int32 or int64, clamped into [0,C] */
  const moiety_tensor* out;    /* [E,C,H]; by default in x's dtype, or bfloat16 for FP8. It may be x itself */
  const moiety_tensor *bias1, *bias2;
  moiety_activation activation;
  const moiety_tensor* expert_activation;
  /* For an FP8 x: one float; floats [E,C] or [E,C,1]; floats or e8m0 [E,C,ceil(H/128)]; or int32
   * [E,C,ceil(H/512)], with the e8m0 scales of four blocks in each, the first in the lowest byte. For any
   * other x, a static scale as in a grouped GEMM. */
  const moiety_tensor* x_scale;
  const moiety_tensor* hidden_scale;
  int32_t fast_accumulation;
  int32_t zero_unfilled; /* write 0 to the other rows of out. Otherwise they are left as they are */
  /* Read when planning: */
  int64_t expected_rows; /* an expert's usual count, which guides the choice of kernels; 0 if unknown */
  const char* up_tactic;
  const char* down_tactic;
  int32_t max_sms;
  int32_t batch_invariant;

  const moiety_projection *up, *down;
} moiety_batched_moe_args;

MOIETY_API moiety_status moiety_batched_moe_plan(const moiety_batched_moe_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_batched_moe_run(const moiety_plan* plan, const moiety_batched_moe_args* args,
                                                moiety_launch launch);

/* ---- Permute: one copy of x[t] for each slot (t,j), sorted by expert, then by t and j ---- */

typedef struct moiety_permute_args {
  size_t size;
  const moiety_tensor* x;   /* [T,H] */
  const moiety_tensor* ids; /* [T,k] int32 or int64 */
  int64_t num_experts;
  const moiety_tensor* out;     /* [T*k,H] in x's dtype; rows past the last offset are 0 */
  const moiety_tensor* offsets; /* [E] int32, dense */
  const moiety_tensor* rows; /* [T,k] int32, dense: each slot's row of out; -1 if its id is outside [0,E) */
  int32_t max_sms;           /* the most SMs to occupy; 0 for all; read when planning */
} moiety_permute_args;

MOIETY_API moiety_status moiety_permute_plan(const moiety_permute_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_permute_run(const moiety_plan* plan, const moiety_permute_args* args,
                                            moiety_launch launch);

/* ---- Combine: out[t] = sum_j weights[t,j] * y[rows[t,j]], in order of j ---- */

typedef struct moiety_combine_args {
  size_t size;
  const moiety_tensor* y;       /* [M,H] */
  const moiety_tensor* rows;    /* [T,k] int32 or int64; one outside [0,M) adds nothing */
  const moiety_tensor* weights; /* [T,k] */
  const moiety_tensor* out;     /* [T,H]; by default in y's dtype */
  int32_t max_sms;              /* the most SMs to occupy; 0 for all; read when planning */
} moiety_combine_args;

MOIETY_API moiety_status moiety_combine_plan(const moiety_combine_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_combine_run(const moiety_plan* plan, const moiety_combine_args* args,
                                            moiety_launch launch);

/* ---- For language bindings ---- */

/* One more folder in which to look for libnvrtc. Call it before the first plan on a GPU. */
MOIETY_API moiety_status moiety_add_nvrtc_folder(const char* folder);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_MOIETY_H_ */
