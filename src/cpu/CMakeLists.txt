set(sources backend.cpp formats.cpp gemm.cpp moe.cpp route.cpp sums.cpp tactics.cpp threads.cpp wgrad.cpp
            kernel_generic.cpp interrupt.cpp lora.cpp plain_rows.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND sources kernel_avx2.cpp kernel_avx512.cpp)
endif()
target_sources(moiety_core PRIVATE ${sources})

function(add_source_options files)
  set_property(SOURCE ${files} TARGET_DIRECTORY moiety_core APPEND PROPERTY COMPILE_OPTIONS ${ARGN})
  set_property(SOURCE ${files} TARGET_DIRECTORY moiety_core PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# Only the multiply-adds that the code spells out are fused, so a loop's vector body and its scalar tail give
# the same bits. GCC vectorises a loop with comparisons only if it may assume that they do not trap.
add_source_options("${sources}" -ffp-contract=off -fno-trapping-math ${moiety_arithmetic_options})
add_source_options(kernel_avx2.cpp -mavx2 -mfma -mf16c)
add_source_options(kernel_avx512.cpp -mavx512f -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
if(MOIETY_FUZZ)
  # Tracing the comparisons of inner loops takes most of a fuzzer's time, and tells it nothing.
  add_source_options("${sources}" -fno-sanitize-coverage=trace-cmp)
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(moiety_core PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
else()
  message(WARNING "OpenMP was not found, so the CPU back end will use one thread")
endif()
