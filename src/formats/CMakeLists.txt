target_sources(moiety_core PRIVATE arrange.cpp assemble.cpp file.cpp float_checkpoints.cpp integer_checkpoints.cpp quantize.cpp
                                   quantized.cpp safetensors.cpp source.cpp)
