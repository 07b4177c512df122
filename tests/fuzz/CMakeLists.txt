# With MOIETY_FUZZ each target is a fuzzer. Otherwise it only replays inputs, which is a test.
add_library(moiety_fuzz_support STATIC support/arguments.cpp support/calls.cpp support/harness.cpp
                                       support/tensors.cpp support/use_weights.cpp)
target_link_libraries(moiety_fuzz_support PUBLIC moiety_core)
if(MOIETY_FUZZ)
  set(MOIETY_FUZZ_SECONDS 60 CACHE STRING "How long ctest runs each fuzzer")
  target_link_options(moiety_fuzz_support INTERFACE -fsanitize=fuzzer LINKER:--undefined=LLVMFuzzerTestOneInput)
else()
  target_sources(moiety_fuzz_support PRIVATE support/replay.cpp)
  # They take far longer to compile than to run.
  target_compile_options(moiety_fuzz_support PUBLIC -O0)
endif()

# After the name come the test's inputs: files, folders, or a number of random ones.
function(add_fuzz_target name)
  add_executable(moiety_fuzz_${name} ${name}.cpp)
  target_link_libraries(moiety_fuzz_${name} PRIVATE moiety_fuzz_support)
  if(MOIETY_FUZZ)
    # What it learns goes into the first folder, and an input that fails beside it.
    set(learnt ${CMAKE_CURRENT_BINARY_DIR}/${name})
    file(MAKE_DIRECTORY ${learnt})
    list(FILTER ARGN EXCLUDE REGEX ^-runs=)
    foreach(seed IN LISTS ARGN)
      file(COPY ${seed} DESTINATION ${learnt})
    endforeach()
    add_test(NAME Fuzz.${name} COMMAND moiety_fuzz_${name} -max_total_time=${MOIETY_FUZZ_SECONDS} -timeout=60
                                       -artifact_prefix=${learnt}- ${learnt})
  else()
    add_test(NAME Replay.${name} COMMAND moiety_fuzz_${name} ${ARGN} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  endif()
endfunction()

add_fuzz_target(operations -runs=5000)
add_fuzz_target(checkpoints -runs=1000)
add_fuzz_target(models -runs=2000)
add_fuzz_target(weights_file -runs=1000 corpus/weights_file ../python/weights)
add_fuzz_target(tuning_file corpus/tuning_file ../cpp/tune/format1.txt)
if(MOIETY_CUDA)
  add_fuzz_target(bundle corpus/bundle ../cpp/cuda/format1.bundle)
  add_fuzz_target(cache_entry corpus/cache_entry)
endif()
