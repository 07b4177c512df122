/* Quantized expert weights, and block scales. The conventions are those of moiety.h. */
#ifndef MOIETY_QUANTIZED_H_
#define MOIETY_QUANTIZED_H_

#include "moiety/layer.h"
#include "moiety/moiety.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Memory ----
 * A moiety_quantized is a handle to a few dense arrays, on the CPU or on one GPU. Keep it until the last
 * graph that captured it is gone. */

/* `allocate` gives memory that is aligned to 16 bytes, or NULL. `release` gets it back when no handle needs
 * it any more, perhaps on another thread. Work that reads it may still be queued on the stream, so reuse it
 * only in that stream's order. */
typedef struct moiety_allocator {
  void* context;
  void* (*allocate)(void* context, moiety_device device, size_t bytes);
  void (*release)(void* context, void* data);
} moiety_allocator;

/* How a function below runs. NULL stands for all zeros: the default stream, and memory of the library's own.
 */
typedef struct moiety_context {
  size_t size;
  void* stream;              /* of the GPU that is written, or else of the one that is read */
  moiety_allocator cpu, gpu; /* for the result, and for scratch memory */
} moiety_context;

/* ---- Making weights ----
 * These functions allocate, and wait for their work: call them outside a capture. */

typedef struct moiety_quantize_args {
  size_t size;
  const moiety_tensor* w; /* [E,N,K], or [N,K] for one expert; finite */
  const char* format;     /* fp8, fp8_channel, fp8_block, int8, int4, mxfp8, mxfp4 or nvfp4 */
  /* int8 and int4 only: */
  int64_t group_size;         /* the columns under one scale, or -1 for whole rows; by default -1 and 128 */
  int32_t zero_points;        /* give each group one */
  void* stream;               /* on which w is ready */
  moiety_allocator allocator; /* for w's device; by default the library's own */
} moiety_quantize_args;

/* On w's device. Every device gives the same codes and scales. */
MOIETY_API moiety_status moiety_quantize(const moiety_quantize_args* args, moiety_quantized** quantized);

/* A checkpoint's tensors. Either all start with an axis of E experts, or there is one expert and none does.
 * G is the number of groups, and b the bits.
 *
 * kind                weights               scales            zeros                groups
 * fp8                 [N,K] FP8             see the manual
 * gptq, gptq_v2       [K*b/32,N] int32      [G,N]             [G,N*b/32] int32     [K], optional
 * awq                 [K,N/8] int32         [G,N]             [G,N/8] int32
 * compressed_tensors  as that library stores them; packed integers need `shape`
 * mxfp4               [N,K/2] bytes         [N,K/32] e8m0
 * nvfp4               [N,K/2] bytes         [N,K/16] e4m3     needs `global_scale`
 * integers            [N,K] int8 or uint8   [N,G] or [N]      like the scales, and added; optional */
typedef struct moiety_checkpoint {
  size_t size;
  const char* kind;
  const moiety_tensor* weights;
  const moiety_tensor* scales;
  const moiety_tensor* zeros;
  const moiety_tensor* groups;       /* each column's group */
  const moiety_tensor* global_scale; /* one value; or for each expert one, two halves', or every row's */
  const moiety_tensor* shape;        /* N and K */
  int32_t global_divides;            /* nvfp4: as in compressed-tensors, and unlike ModelOpt */
  /* Where the shapes leave them open: */
  int64_t bits;
  int64_t block_rows;         /* of FP8; by default 1 */
  int64_t block_columns;      /* the size of a group; -1 for whole rows */
  void* stream;               /* on which the tensors are ready */
  moiety_allocator allocator; /* for the device of `weights`; by default the library's own */
  /* If it is not 0, each tensor above is the first of this many in a C array, one for each expert. They have
   * the same shape, strides, dtype and device. */
  int64_t listed;
  /* fp8: read the tensors where they are. They must be contiguous, on one device, and hold a scale for each
   * expert. Nothing is allocated or waited for. */
  int32_t in_place;
  /* gptq: 1 if every zero point is the middle of the range, so that none is kept; -1 if not; 0 if unknown. */
  int32_t symmetric;
  int32_t act_order; /* keep `groups` even if they are runs of columns */
} moiety_checkpoint;

/* On the device of `weights`, with every value unchanged. */
MOIETY_API moiety_status moiety_quantized_import(const moiety_checkpoint* checkpoint,
                                                 moiety_quantized** quantized);

/* From a name such as "cpu" or "cuda:0". On their own device, the new weights share the old ones' memory. */
MOIETY_API moiety_status moiety_quantized_to(const moiety_quantized* from, const char* device,
                                             moiety_quantized** quantized);
MOIETY_API moiety_status moiety_quantized_to_with(const moiety_quantized* from, const char* device,
                                                  const moiety_context* context,
                                                  moiety_quantized** quantized);

typedef struct moiety_indices {
  const int64_t* values;
  int64_t count;
} moiety_indices;

/* Both keep every value. Where a cut or a joint falls inside a block, its scale is repeated over smaller
 * ones. */
MOIETY_API moiety_status moiety_quantized_select(const moiety_quantized* from, moiety_indices experts,
                                                 moiety_indices rows, moiety_range columns,
                                                 moiety_quantized** quantized);
MOIETY_API moiety_status moiety_quantized_select_with(const moiety_quantized* from, moiety_indices experts,
                                                      moiety_indices rows, moiety_range columns,
                                                      const moiety_context* context,
                                                      moiety_quantized** quantized);
/* `axis` is 0 for the experts, or 1 for the rows, such as those of a gate and an up projection. */
MOIETY_API moiety_status moiety_quantized_concatenate(const moiety_quantized* const* parts, int64_t count,
                                                      int64_t axis, moiety_quantized** quantized);
MOIETY_API moiety_status moiety_quantized_concatenate_with(const moiety_quantized* const* parts,
                                                           int64_t count, int64_t axis,
                                                           const moiety_context* context,
                                                           moiety_quantized** quantized);

/* A versioned safetensors file. Saving replaces it atomically, and loading gives weights on the CPU. */
MOIETY_API moiety_status moiety_quantized_save(const moiety_quantized* quantized, const char* path);
MOIETY_API moiety_status moiety_quantized_load(const char* path, moiety_quantized** quantized);
MOIETY_API moiety_status moiety_quantized_load_with(const char* path, const moiety_context* context,
                                                    moiety_quantized** quantized);
/* From the content of such a file. */
MOIETY_API moiety_status moiety_quantized_load_bytes(const void* content, size_t bytes,
                                                     const moiety_context* context,
                                                     moiety_quantized** quantized);

MOIETY_API void moiety_quantized_destroy(moiety_quantized* quantized);

typedef struct moiety_quantized_info {
  const char* format; /* static */
  moiety_device device;
  int64_t shape[3];
  int64_t block[2]; /* the rows and columns under one scale; 0 columns if each names its own group */
  size_t bytes;
} moiety_quantized_info;

MOIETY_API moiety_status moiety_quantized_describe(const moiety_quantized* quantized,
                                                   moiety_quantized_info* info);

/* ---- The arrays ----
 * Each is dense, and starts with an axis of experts. An expert's rows say all about it, so writing one
 * expert's over another's, in every array, moves that expert. A GPU's arrays are the kernels' own, and may
 * change between releases. */

enum { MOIETY_LAYOUT_TEXT_BYTES = 384, MOIETY_LAYOUT_ARRAYS = 8 };

typedef struct moiety_layout_array {
  const char* name; /* static */
  moiety_dtype dtype;
  int64_t shape[3];
} moiety_layout_array;

/* It follows from the format, the shape and the device, and never from values. */
typedef struct moiety_layout {
  char text[MOIETY_LAYOUT_TEXT_BYTES]; /* says all the rest: layouts are equal if their texts are */
  const char* format;                  /* static */
  int64_t shape[3];
  int64_t count;
  moiety_layout_array arrays[MOIETY_LAYOUT_ARRAYS];
} moiety_layout;

MOIETY_API moiety_status moiety_quantized_layout(const moiety_quantized* quantized, moiety_layout* layout);
MOIETY_API moiety_status moiety_layout_parse(const char* text, moiety_layout* layout);

/* Writes the address of each of the layout's arrays, in its order. */
MOIETY_API moiety_status moiety_quantized_tensors(const moiety_quantized* quantized,
                                                  void* addresses[MOIETY_LAYOUT_ARRAYS]);

/* The next two copy nothing and wait for nothing. `tensors` are in the layout's order. One whose elements are
 * single bytes may be uint8. */
MOIETY_API moiety_status moiety_quantized_from_tensors(const char* layout, const moiety_tensor* tensors,
                                                       int64_t count, moiety_quantized** quantized);
MOIETY_API moiety_status moiety_quantized_view(const moiety_quantized* from, moiety_range experts,
                                               moiety_quantized** quantized);

/* For weights over the caller's tensors. `release(owner)` is called once this handle is gone, and every view
 * and layer that is made of it from now on; or at once, if the call fails. */
MOIETY_API moiety_status moiety_quantized_hold(moiety_quantized* quantized, void* owner,
                                               void (*release)(void* owner));

/* New values at the same addresses; after a refusal the old ones are intact. `to` must be able to hold every
 * value of `from`. On one device the copy is only queued on the stream, and can be captured. */
MOIETY_API moiety_status moiety_quantized_copy(const moiety_quantized* to, const moiety_quantized* from,
                                               const moiety_context* context);
/* Likewise from finite floats, which are rounded to the layout of `to`. It waits, to check them. */
MOIETY_API moiety_status moiety_quantize_into(const moiety_quantized* to, const moiety_tensor* w,
                                              const moiety_context* context);

/* ---- Dequantize: in float32, then rounded once to out's dtype ---- */

typedef struct moiety_dequantize_args {
  size_t size;
  const moiety_quantized* w;
  const moiety_tensor* out; /* [E,N,K], dense */
  moiety_dtype out_dtype;   /* default: out's, or else float32 */
} moiety_dequantize_args;

MOIETY_API moiety_status moiety_dequantize_plan(const moiety_dequantize_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_dequantize_run(const moiety_plan* plan, const moiety_dequantize_args* args,
                                               moiety_launch launch);

/* ---- The swizzled layout of block scales, in tiles of 128 by 4 ----
 * The tensors' scales lie back to back. Padding, and the rest of out, is written as 0. Shapes on a GPU cannot
 * be checked: a negative extent counts as 0, and the work stops at the first tensor that does not fit.
 * To swizzle row-wise, scales may also be a dense [M,C] with no padding, as quantizing to MXFP8 gives it. */

typedef struct moiety_swizzle_args {
  size_t size;
  const moiety_tensor* scales; /* flat and dense, of any one-byte dtype */
  const moiety_tensor*
      shapes;               /* [G,2] int32 or int64: each data tensor's; on the host or on scales' device */
  const moiety_tensor* out; /* flat, too. By default exact, or with shapes on a GPU an upper bound */
  int32_t columnwise;       /* blocks run down the data's columns */
  int32_t compact;          /* the plain layout's outer dimension is not padded */
  int64_t block;            /* the values under one scale; by default 32 */
} moiety_swizzle_args;

MOIETY_API moiety_status moiety_swizzle_scales_plan(const moiety_swizzle_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_swizzle_scales_run(const moiety_plan* plan, const moiety_swizzle_args* args,
                                                   moiety_launch launch);
MOIETY_API moiety_status moiety_unswizzle_scales_plan(const moiety_swizzle_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_unswizzle_scales_run(const moiety_plan* plan, const moiety_swizzle_args* args,
                                                     moiety_launch launch);

/* ---- Grouped rows to MXFP8. Rows past the last offset give 0 ---- */

typedef struct moiety_mxfp8_args {
  size_t size;
  const moiety_tensor* x;       /* [M,K] bfloat16, float16 or float32 */
  const moiety_tensor* offsets; /* [E] as in a grouped GEMM; without them there is one group */
  const moiety_tensor* values;  /* [M,K] float8_e4m3fn */
  /* Dense bytes. Plain and row-wise: [M,ceil(K/32)]. Otherwise flat, with each group padded to whole tiles,
   * and as long as the plan says. */
  const moiety_tensor* scales;
  int32_t columnwise;
  int32_t swizzled;
} moiety_mxfp8_args;

MOIETY_API moiety_status moiety_quantize_mxfp8_plan(const moiety_mxfp8_args* args, moiety_plan** plan);
MOIETY_API moiety_status moiety_quantize_mxfp8_run(const moiety_plan* plan, const moiety_mxfp8_args* args,
                                                   moiety_launch launch);

#ifdef __cplusplus
}
#endif

#endif /* MOIETY_QUANTIZED_H_ */
