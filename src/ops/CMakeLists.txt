target_sources(
  moiety_core PRIVATE
  core/plan.cpp
  grouped/grouped_dglu.cpp grouped/grouped_gemm.cpp grouped/grouped_sum.cpp grouped/grouped_wgrad.cpp
  inputs/backward_product.cpp inputs/fp8_weights.cpp inputs/offsets.cpp inputs/ordered_input.cpp
  inputs/plain_operand.cpp inputs/recoded_input.cpp inputs/transposed_gemm.cpp inputs/weight_quantizer.cpp
  inputs/wgrad_product.cpp
  layer/layer.cpp layer/linear.cpp layer/training.cpp
  moe/backward.cpp moe/batched.cpp moe/chunk.cpp moe/expert_gemms.cpp moe/fp8_experts.cpp moe/fused_moe.cpp
  moe/small_batch.cpp moe/sorted.cpp
  projection/fp8_image.cpp projection/lora.cpp
  routing/combine.cpp routing/permute.cpp routing/route.cpp
)
