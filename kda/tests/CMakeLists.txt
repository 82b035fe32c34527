add_executable(tercet_kda_tests accuracy_test.cpp arguments_test.cpp call.cpp elements_test.cpp guarantees_test.cpp
                                reference.cpp tensor.cpp)
target_include_directories(tercet_kda_tests PRIVATE ..)
target_link_libraries(tercet_kda_tests PRIVATE Tercet::kda GTest::gtest_main Threads::Threads)
tercet_enable_warnings(tercet_kda_tests)
gtest_discover_tests(tercet_kda_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
