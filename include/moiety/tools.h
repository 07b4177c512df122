/* What the `moiety` command is built on: plans for a model rather than for tensors, named cards, a report on
 * the installation, and kernels compiled ahead of time. The conventions are those of moiety.h.
 *
 * A `device` is "cpu", "cuda:N", or the name of a profile such as "L40S", in any case and spacing.
 * JSON that a function here hands out is valid until the same thread calls that function again. */
#ifndef MOIETY_TOOLS_H_
#define MOIETY_TOOLS_H_

#include "moiety/moiety.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Models ---- */

/* A layer whose tensors are dense and aligned, with stacked weights. */
typedef struct moiety_model {
  size_t size;
  int64_t experts, top_k, hidden, intermediate;
  moiety_dtype dtype; /* of x, the weights, the biases and out; default: bfloat16 */
  moiety_activation activation;
  int32_t column_major;       /* w1 and w2 are transposed views of [E,H,2I] and [E,I,H] */
  int32_t biases;             /* there are bias1 and bias2 */
  moiety_dtype routing_dtype; /* of the routing weights; default: float32 */
  int32_t max_sms;
  int32_t weight_on_input;
  /* Unless `format` is NULL, w1 and w2 are what moiety_quantize makes of them with these settings. */
  const char* format;
  int64_t group_size;
  int32_t zero_points;
  int32_t fast_accumulation;
  int64_t precision; /* a moiety_precision */
  /* Unless `lora_rank` is 0, both projections have an adapter of that rank, with dense factors. */
  int32_t lora_rank;
  moiety_dtype lora_dtype; /* default: `dtype` */
  int32_t lora_pair;       /* w1 has one for its gates and one for its ups */
  int32_t lora_stacked;    /* the factors have an axis of adapters, and calls name each token's */
  int64_t backward; /* moiety_warm also compiles a training step's kernels, as moiety_layer_prepare_backward
                       does */
} moiety_model;

/* The layer's plan. On "cpu" or "cuda:N" it is what moiety_fused_moe_plan gives for such tensors. On a
 * profile it needs no GPU, driver or NVRTC and compiles nothing: it can be explained and measured, but not
 * run. */
MOIETY_API moiety_status moiety_model_plan(const moiety_model* model, const char* device, int64_t tokens,
                                           moiety_plan** plan);

/* ---- Reports ---- */

/* [{"name", "architecture" (90 for compute capability 9.0), "target", "sms", "shared_per_block",
 *   "shared_per_sm", "l2_bytes", "clock_hz", "memory_bytes_per_second", "mma_macs_per_cycle",
 *   "l2_bytes_per_cycle"}, ...] */
MOIETY_API moiety_status moiety_profiles(const char** json);

/* What is missing is reported, and is no failure. Each "error" is null if there is none.
 * {"version", "cuda" (whether this build has it),
 *  "driver": {"version", "error"},
 *  "gpus": [{"device" ("cuda:0"), "profile" (as above, or null), "error",
 *            "families": [{"name", "refused", "standings": {work: standing, ...}}, ...]}, ...],
 *  "nvrtc": {"path", "version", "error", "looked": [{"path", "error"}, ...]},
 *  "cache": {"folder", "entries", "bytes", "writable"},
 *  "bundles": [{"path", "kernels", "stale" (how many were built from other sources), "error"}, ...],
 *  "cpu": {"tactics": [{"name", "refused"}, ...]}} */
MOIETY_API moiety_status moiety_doctor(const char** json);

/* ---- Unproven families: kernels that have never run on a card, and that each machine enables for itself
 * ----
 *
 * moiety_doctor lists those of each GPU. A kind of work is "16-bit", "fp8", "weight-only", "block-scaled" or
 * "wgrad". A standing is "untried", "enabled", "slower", "failed" or "disabled". */

/* Runs the GEMMs of the model's layer, and their wgrads, on "cuda:N" with and without the family. It checks
 * and times each of the family's tactics. They may hang or crash, so call it in a process that can be ended.
 * {"laps": [{"work", "microseconds_with", "microseconds_without"}, ...] (of the planner's choices),
 *  "problems": as in moiety_tuning_report, where a tactic whose output is wrong has "failed"} */
MOIETY_API moiety_status moiety_time_family(const moiety_model* model, const char* device, int64_t tokens,
                                            const char* family, const char** json);

typedef struct moiety_speedup {
  const char* work;
  double ratio; /* of a lap's time without the family to its time with it */
} moiety_speedup;

/* Keeps the verdict in the kernel cache's folder, in place of any earlier one. If the family passed, later
 * processes may choose it for each kind of work that it speeds up. It runs nothing on the GPU. */
MOIETY_API moiety_status moiety_judge_family(const char* device, const char* family, int32_t passed,
                                             const moiety_speedup* speedups, size_t count);

/* ---- Bundles: compiled kernels in one file, which then run with no NVRTC ---- */

/* `report` is called on the caller's thread, first with done = 0. It may be NULL. Nonzero cancels the work.
 */
typedef struct moiety_progress {
  int32_t (*report)(void* context, int64_t done, int64_t total);
  void* context;
} moiety_progress;

/* Compiles every kernel that fused_moe, route and a layer object can need for the model on a card for up to
 * `max_tokens` tokens, and writes the bundle at `path`, or extends it, atomically. A profile's name needs
 * NVRTC, but no GPU or driver. */
MOIETY_API moiety_status moiety_warm(const moiety_model* model, const char* device, int64_t max_tokens,
                                     const char* path, moiety_progress progress);

/* Later plans take their kernels from this bundle, as from those in MOIETY_BUNDLE (paths between colons). */
MOIETY_API moiety_status moiety_add_bundle(const char* path);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_TOOLS_H_ */
