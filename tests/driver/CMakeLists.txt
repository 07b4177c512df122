find_package(GTest REQUIRED)
include(GoogleTest)

# The loader hands out a library that is already loaded, so linking to this one makes it Moiety's driver.
add_library(moiety_mock SHARED mock_driver.cpp mock_nvrtc.cpp)
target_include_directories(moiety_mock PRIVATE $<TARGET_PROPERTY:moiety_core,INCLUDE_DIRECTORIES>)
target_compile_options(moiety_mock PRIVATE $<TARGET_PROPERTY:moiety_core,COMPILE_OPTIONS>)
target_link_libraries(moiety_mock PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(moiety_mock PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)

add_executable(moiety_driver_tests calls.cpp clusters_test.cpp failures_test.cpp families_test.cpp launches_test.cpp
                                   serving_test.cpp nvrtc_test.cpp tuning_test.cpp)
target_link_libraries(moiety_driver_tests PRIVATE moiety_core moiety_mock GTest::gtest_main)
target_compile_definitions(moiety_driver_tests PRIVATE MOIETY_MOCK="$<TARGET_FILE:moiety_mock>")
target_compile_options(moiety_driver_tests PRIVATE ${moiety_test_options})
precompile_headers_for_sanitizers(moiety_driver_tests gtest/gtest.h)

gtest_discover_tests(moiety_driver_tests DISCOVERY_MODE PRE_TEST)
