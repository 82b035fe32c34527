find_package(SQLite3 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

set(TERCET_AGENT_ROOT "${CMAKE_CURRENT_SOURCE_DIR}")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# The work is in system calls, so more optimisation would only lengthen the build. Arithmetic asks for more itself.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

# tercet_agent_part(NAME SOURCES ... LIBRARIES ...) makes the library tercet_agent_NAME.
function(tercet_agent_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;LIBRARIES")
  add_library(tercet_agent_${name} STATIC ${part_SOURCES})
  target_include_directories(tercet_agent_${name} PUBLIC "${TERCET_AGENT_ROOT}" "${TERCET_AGENT_ROOT}/include")
  target_link_libraries(tercet_agent_${name} PUBLIC ${part_LIBRARIES})
  tercet_enable_warnings(tercet_agent_${name})
  tercet_use_precompiled(tercet_agent_${name})
  # Designated initialisers leave defaults out, and a unity build makes each source look like a header.
  target_compile_options(tercet_agent_${name} PUBLIC -Wno-missing-field-initializers -Wno-subobject-linkage)
endfunction()

# tercet_agent_test(NAME SOURCES ... LIBRARIES ...) makes the test program tercet_agent_NAME_test.
function(tercet_agent_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  if(TERCET_BUILD_TESTS)
    list(TRANSFORM test_SOURCES PREPEND "${TERCET_AGENT_ROOT}/tests/")
    add_executable(tercet_agent_${name}_test ${test_SOURCES})
    target_link_libraries(tercet_agent_${name}_test PRIVATE ${test_LIBRARIES} GTest::gtest_main)
    tercet_enable_warnings(tercet_agent_${name}_test)
    tercet_use_precompiled(tercet_agent_${name}_test)
    gtest_discover_tests(tercet_agent_${name}_test DISCOVERY_MODE PRE_TEST)
  endif()
endfunction()

set(TERCET_AGENT_PARTS memory link tools model loop deploy cli CACHE STRING "")
foreach(part IN LISTS TERCET_AGENT_PARTS)
  add_subdirectory(${part})
endforeach()
