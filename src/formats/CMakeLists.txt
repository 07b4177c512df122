target_sources(moiety_core PRIVATE act_order.cpp arrange.cpp assemble.cpp fields.cpp file.cpp float_checkpoints.cpp
                                   integer_checkpoints.cpp layout.cpp mover.cpp quantize.cpp quantized.cpp
                                   safetensors.cpp source.cpp)
