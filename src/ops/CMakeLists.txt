target_sources(moiety_core PRIVATE combine.cpp fused_moe.cpp grouped_gemm.cpp layer.cpp linear.cpp offsets.cpp
                                   permute.cpp plan.cpp profile_backend.cpp recoded_input.cpp route.cpp)
target_sources(moiety_core PRIVATE grouped_dglu.cpp grouped_wgrad.cpp plain_operand.cpp)
target_sources(moiety_core PRIVATE dequantized_gemm.cpp)
target_sources(moiety_core PRIVATE fused_moe_backward.cpp grouped_sum.cpp)
