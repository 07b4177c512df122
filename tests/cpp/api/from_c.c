/* Compiled as strict C99. */
#include "moiety/backward.h"
#include "moiety/layer.h"
#include "moiety/moiety.h"
#include "moiety/quantized.h"
#include "moiety/tools.h"
#include "moiety/training.h"

/* One row of two columns times one expert's [1,2] matrix. */
moiety_status dot_product_from_c(float x[2], float w[2], float* out) {
  const moiety_device cpu = {MOIETY_CPU, 0};
  const moiety_dtype float32 = {MOIETY_FLOAT, 32, 1};
  const moiety_dtype int32 = {MOIETY_INT, 32, 1};
  const int64_t shape[] = {1, 1, 2};
  int32_t end = 1;
  const moiety_tensor x_tensor = {x, cpu, 2, float32, shape + 1};
  const moiety_tensor w_tensor = {w, cpu, 3, float32, shape};
  const moiety_tensor offsets = {&end, cpu, 1, int32, shape};
  const moiety_tensor out_tensor = {out, cpu, 2, float32, shape};
  const moiety_grouped_gemm_args args = {.size = sizeof args,
                                         .x = &x_tensor,
                                         .w = {.stacked = &w_tensor},
                                         .offsets = &offsets,
                                         .out = &out_tensor};
  const moiety_launch launch = {0};

  moiety_plan* plan;
  moiety_status status = moiety_grouped_gemm_plan(&args, &plan);
  if (status == MOIETY_OK) status = moiety_grouped_gemm_run(plan, &args, launch);
  moiety_plan_destroy(plan);
  return status;
}
