cmake_minimum_required(VERSION 3.22)
project(moiety VERSION 0.1.0 LANGUAGES C CXX)

option(MOIETY_CUDA "Build the CUDA back end. It needs cuda.h and nvrtc.h, but no nvcc" ON)
option(MOIETY_TESTS "Build the C++ tests. They need GoogleTest" OFF)
option(MOIETY_PYTHON "Build the Python extension. It needs nanobind" OFF)
option(MOIETY_SANITIZE "Build with ASan and UBSan, whose every finding is fatal" OFF)
option(MOIETY_FUZZ "Build the fuzzers, and everything as for MOIETY_SANITIZE. They need Clang and libFuzzer" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# GCC 12 can rewrite a loop's address as an offset from null, later take that for a null access, and drop the
# calls to the whole function.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-delete-null-pointer-checks>)

if(MOIETY_SANITIZE OR MOIETY_FUZZ)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()
# Tests take far longer to compile than to run, and under the sanitizers so does the library. There GCC takes half
# the time with -Og and calls in place of ASan's inline checks. Only the CPU's arithmetic is worth more.
set(moiety_test_options $<$<CONFIG:Release>:-O1>)
set(moiety_arithmetic_options "")
if(MOIETY_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Og --param=asan-instrumentation-with-call-threshold=0)
  set(moiety_test_options "")
  set(moiety_arithmetic_options -O1 --param=asan-instrumentation-with-call-threshold=7000)
endif()
if(MOIETY_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()

# The rest of that time goes into reading the same standard headers. Sources with options of their own skip this.
function(precompile_headers_for_sanitizers target)
  if(MOIETY_SANITIZE)
    set(headers algorithm array cmath filesystem functional map memory mutex optional span string vector ${ARGN})
    list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
    target_precompile_headers(${target} PRIVATE ${headers})
  endif()
endfunction()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

# The whole library with its internals in reach, for tests and tools.
add_library(moiety_core STATIC)
target_include_directories(moiety_core PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(moiety_core PUBLIC -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
target_link_libraries(moiety_core PUBLIC Threads::Threads)
precompile_headers_for_sanitizers(moiety_core)

add_subdirectory(src/api)
add_subdirectory(src/ops)
add_subdirectory(src/backend)
add_subdirectory(src/formats)
add_subdirectory(src/plan)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
add_subdirectory(src/support)
add_subdirectory(src/tune)

# The same objects behind the C ABI. Hidden visibility alone would still export the standard library's
# template instances, hence the version script.
set(moiety_exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(moiety SHARED $<TARGET_OBJECTS:moiety_core>)
add_library(moiety::moiety ALIAS moiety)
target_include_directories(moiety INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(moiety PRIVATE moiety_core)
target_link_options(moiety PRIVATE LINKER:--version-script=${moiety_exports})
set_target_properties(moiety PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                                        LINKER_LANGUAGE CXX LINK_DEPENDS ${moiety_exports})

include(cmake/install.cmake)

if(MOIETY_PYTHON)
  add_subdirectory(python)
endif()
if(MOIETY_TESTS OR MOIETY_FUZZ)
  enable_testing()
  add_subdirectory(tests/fuzz)
endif()
if(MOIETY_TESTS)
  add_subdirectory(tests/cpp)
  if(MOIETY_CUDA)
    add_subdirectory(tests/driver)
    add_subdirectory(tools)
  endif()
  if(MOIETY_CUDA AND MOIETY_PYTHON)
    add_subdirectory(tests/simulator)
  endif()
endif()
