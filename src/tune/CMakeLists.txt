target_sources(moiety_core PRIVATE file.cpp key.cpp measure.cpp numbers.cpp tuner.cpp workload.cpp)
if(MOIETY_CUDA)
  target_sources(moiety_core PRIVATE gpu_bench.cpp gpu_queue.cpp)
endif()
