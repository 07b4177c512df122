# Assembles a complete, relocatable package in <build>/python/moiety. A wheel is a copy of that folder.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_folder
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG HINTS ${nanobind_folder})
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "MOIETY_PYTHON needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

# The wheel apache-tvm-ffi, by DLPack's authors, has its header. Nothing else of it is used.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                OUTPUT_VARIABLE python_path)
find_path(dlpack_folder dlpack/dlpack.h NO_CACHE HINTS ${python_path} PATH_SUFFIXES tvm_ffi/include)
if(NOT dlpack_folder)
  message(FATAL_ERROR "MOIETY_PYTHON needs DLPack's header: ${Python_EXECUTABLE} -m pip install apache-tvm-ffi")
endif()

nanobind_add_module(
  moiety_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/backward.cpp binding/call.cpp binding/forward.cpp binding/gradients.cpp binding/layer.cpp
  binding/module.cpp binding/operation.cpp binding/options.cpp binding/projection.cpp binding/quantized.cpp
  binding/scales.cpp binding/signals.cpp binding/tools.cpp binding/torch_table.cpp binding/tuning.cpp
  binding/view.cpp)
target_include_directories(moiety_native PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(moiety_native SYSTEM PRIVATE ${dlpack_folder})
target_compile_options(moiety_native PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
target_link_libraries(moiety_native PRIVATE moiety)
set_target_properties(moiety_native PROPERTIES OUTPUT_NAME _native INSTALL_RPATH $ORIGIN
                                               BUILD_WITH_INSTALL_RPATH ON)

# Made afresh by every build, so that a deleted source file leaves nothing behind.
set(package ${CMAKE_CURRENT_BINARY_DIR}/moiety)
add_custom_target(
  moiety_python ALL
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${package}
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_SOURCE_DIR}/moiety ${package}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:moiety_native> ${package}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:moiety> ${package}/$<TARGET_SONAME_FILE_NAME:moiety>
  COMMENT "Assembling the Python package"
  VERBATIM)

install(DIRECTORY ${package} DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT python EXCLUDE_FROM_ALL
        PATTERN __pycache__ EXCLUDE)
