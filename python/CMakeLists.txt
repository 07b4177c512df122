# Assembles a complete, relocatable package in <build>/python/moiety. A wheel is a copy of that folder.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_folder
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG HINTS ${nanobind_folder})
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "MOIETY_PYTHON needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

nanobind_add_module(moiety_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS binding/call.cpp binding/layer.cpp
                    binding/module.cpp binding/options.cpp binding/quantized.cpp binding/tools.cpp
                    binding/torch_table.cpp binding/tuning.cpp binding/view.cpp)
target_sources(moiety_native PRIVATE binding/backward.cpp binding/gradients.cpp binding/signals.cpp)
target_include_directories(moiety_native PRIVATE ${PROJECT_SOURCE_DIR})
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
