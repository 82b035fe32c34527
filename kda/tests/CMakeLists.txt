# These run both with and without an OpenMP runtime in the process.
add_library(tercet_kda_shared_tests OBJECT call.cpp tensor.cpp threads_test.cpp)
target_include_directories(tercet_kda_shared_tests PUBLIC ..)
target_link_libraries(tercet_kda_shared_tests PUBLIC Tercet::kda GTest::gtest_main Threads::Threads)
tercet_enable_warnings(tercet_kda_shared_tests)

function(tercet_add_kda_tests target prefix)
  add_executable(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE tercet_kda_shared_tests)
  tercet_enable_warnings(${target})
  gtest_discover_tests(${target} TEST_PREFIX ${prefix} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
endfunction()

tercet_add_kda_tests(tercet_kda_tests kda. accuracy_test.cpp arguments_test.cpp elements_test.cpp guarantees_test.cpp
                     reference.cpp scheduling_test.cpp)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  tercet_add_kda_tests(tercet_kda_openmp_tests kda.openmp. openmp_test.cpp)
  target_link_libraries(tercet_kda_openmp_tests PRIVATE ${OpenMP_CXX_LIBRARIES})
else()
  message(WARNING "Tercet: skipping the tests of sharing OpenMP's threads, because the compiler has no OpenMP")
endif()
