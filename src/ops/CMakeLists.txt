target_sources(
  moiety_core PRIVATE
  core/plan.cpp
  grouped/grouped_dglu.cpp grouped/grouped_gemm.cpp grouped/grouped_sum.cpp grouped/grouped_wgrad.cpp
  inputs/dequantized_gemm.cpp inputs/offsets.cpp inputs/plain_operand.cpp inputs/recoded_input.cpp
  moe/fused_moe.cpp moe/fused_moe_backward.cpp moe/layer.cpp
  routing/combine.cpp routing/linear.cpp routing/permute.cpp routing/route.cpp
)
