# Finds cuda.h and nvrtc.h, in NVIDIA's wheels or in a toolkit. Nothing of CUDA is linked: the driver and NVRTC
# are loaded when first used.
set(cuda_header_hints "")
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE python_path)
  foreach(folder IN LISTS python_path)
    list(APPEND cuda_header_hints ${folder}/nvidia/cu13 ${folder}/nvidia/cuda_runtime ${folder}/nvidia/cuda_nvrtc)
  endforeach()
endif()

foreach(header cuda nvrtc)
  # Not cached: a wheel's folder may belong to a build environment that is gone by the next run.
  find_path(${header}_folder ${header}.h NO_CACHE
            HINTS ${CUDAToolkit_ROOT} ${cuda_header_hints} ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES include)
  if(NOT ${header}_folder)
    message(FATAL_ERROR "${header}.h was not found. Install a CUDA toolkit (12.4 or later) and set CUDAToolkit_ROOT, or "
                        "`pip install nvidia-cuda-runtime nvidia-cuda-nvrtc`, or build with -DMOIETY_CUDA=OFF.")
  endif()
  target_include_directories(moiety_core SYSTEM PUBLIC ${${header}_folder})
endforeach()
set_target_properties(moiety_core PROPERTIES NVRTC_HEADER_FOLDER ${nvrtc_folder})
