find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.c)
if(NOT MOIETY_CUDA)
  list(FILTER sources EXCLUDE REGEX /tests/cpp/cuda/)
endif()
add_executable(moiety_tests ${sources})
target_link_libraries(moiety_tests PRIVATE moiety_core GTest::gtest_main ${CMAKE_DL_LIBS})
# A wheel of NVRTC keeps its library beside its header, where nothing else would look.
target_compile_definitions(moiety_tests PRIVATE MOIETY_TEST_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}"
                           MOIETY_TEST_NVRTC_FOLDER="$<TARGET_PROPERTY:moiety_core,NVRTC_HEADER_FOLDER>/../lib")
target_compile_options(moiety_tests PRIVATE ${moiety_test_options})
list(FILTER sources INCLUDE REGEX /tests/cpp/cpu/)
set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS ${moiety_arithmetic_options})
set_property(SOURCE ${sources} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
precompile_headers_for_sanitizers(moiety_tests gtest/gtest.h)
# The C sources are there to hold moiety.h to strict C99.
set_target_properties(moiety_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF LINKER_LANGUAGE CXX)
target_compile_options(moiety_tests PRIVATE $<$<COMPILE_LANGUAGE:C>:-pedantic-errors>)
set_source_files_properties(tune/file_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            MOIETY_TUNING_FIXTURE="${CMAKE_CURRENT_SOURCE_DIR}/tune/format1.txt")

gtest_discover_tests(moiety_tests DISCOVERY_MODE PRE_TEST)
