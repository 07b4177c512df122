target_sources(moiety_core PRIVATE activation.cpp arguments.cpp check.cpp check_formats.cpp devices.cpp experts.cpp
                                   guard.cpp input_scales.cpp layer.cpp library.cpp lora.cpp model.cpp operations.cpp
                                   overlap.cpp quantized.cpp quantized_arrays.cpp quantized_import.cpp
                                   router.cpp shard.cpp tensor.cpp tools.cpp tuning.cpp)
target_sources(moiety_core PRIVATE check_backward.cpp check_batched.cpp check_gradients.cpp check_moe.cpp fp8_copy.cpp
                                   projection.cpp)
set_source_files_properties(library.cpp TARGET_DIRECTORY moiety_core
                            PROPERTIES COMPILE_DEFINITIONS MOIETY_VERSION="${PROJECT_VERSION}")
