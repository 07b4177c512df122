if(NOT MOIETY_CUDA)
  target_sources(moiety_core PRIVATE absent.cpp)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/cuda_headers.cmake)

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/*.h
     ${PROJECT_SOURCE_DIR}/kernels/*.cuh ${PROJECT_SOURCE_DIR}/kernels/*.cu)
list(TRANSFORM kernel_files PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE kernel_paths)
set(embed_script ${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
add_custom_command(OUTPUT ${embedded} DEPENDS ${kernel_paths} ${embed_script} VERBATIM COMMENT "Embedding the kernels"
                   COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${kernel_files}"
                           -DOUTPUT=${embedded} -P ${embed_script})
add_custom_target(moiety_embedded_kernels DEPENDS ${embedded})
add_dependencies(moiety_core moiety_embedded_kernels)

target_sources(moiety_core PRIVATE backend.cpp bundle.cpp bundles.cpp collector.cpp compiler.cpp device.cpp disk_cache.cpp
               doctor.cpp driver.cpp formats.cpp gemm_step.cpp gpu_bench.cpp gpu_queue.cpp kernel_source.cpp
               kernel_store.cpp moe_steps.cpp backward_steps.cpp nvrtc.cpp proving.cpp selftest_record.cpp shelf.cpp
               tensor_maps.cpp warm.cpp wgrad_step.cpp ${embedded})
target_link_libraries(moiety_core PUBLIC ${CMAKE_DL_LIBS})
