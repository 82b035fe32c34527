find_package(SQLite3 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(spdlog REQUIRED)

set(TERCET_SANDBOX_ROOT "${CMAKE_CURRENT_SOURCE_DIR}")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# Designated initialisers leave defaults out, and a unity build makes each source look like a header.
set(TERCET_SANDBOX_QUIET -Wno-missing-field-initializers -Wno-subobject-linkage)
# The work is in system calls, so more optimisation would only lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

# tercet_sandbox_part(NAME SOURCES ... LIBRARIES ...) makes the library tercet_sandbox_NAME.
function(tercet_sandbox_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;LIBRARIES")
  add_library(tercet_sandbox_${name} STATIC ${part_SOURCES})
  target_include_directories(tercet_sandbox_${name} PUBLIC "${TERCET_SANDBOX_ROOT}")
  target_link_libraries(tercet_sandbox_${name} PUBLIC ${part_LIBRARIES})
  tercet_enable_warnings(tercet_sandbox_${name})
  tercet_use_precompiled(tercet_sandbox_${name})
  target_compile_options(tercet_sandbox_${name} PUBLIC ${TERCET_SANDBOX_QUIET})
endfunction()

# tercet_sandbox_test(NAME SOURCES ... LIBRARIES ...) makes the test program tercet_sandbox_NAME_test.
function(tercet_sandbox_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  if(TERCET_BUILD_TESTS)
    list(TRANSFORM test_SOURCES PREPEND "${TERCET_SANDBOX_ROOT}/tests/")
    add_executable(tercet_sandbox_${name}_test ${test_SOURCES})
    target_link_libraries(tercet_sandbox_${name}_test PRIVATE ${test_LIBRARIES} GTest::gtest_main)
    tercet_enable_warnings(tercet_sandbox_${name}_test)
    tercet_use_precompiled(tercet_sandbox_${name}_test)
    gtest_discover_tests(tercet_sandbox_${name}_test DISCOVERY_MODE PRE_TEST)
  endif()
endfunction()

# tercet_sandbox_embed(LIBRARY FUNCTION PROGRAM) gives LIBRARY `std::string_view tercet::sandbox::FUNCTION()`, the
# bytes of the target PROGRAM. So tercet-sandbox is one file, and an unprivileged VMM needs no access to its folder.
function(tercet_sandbox_embed library function program)
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${function}.cc")
  set(file "$<TARGET_FILE:${program}>")
  file(READ "${TERCET_SANDBOX_ROOT}/os/embedded.cpp.in" template)
  string(CONFIGURE "${template}" contents @ONLY)
  file(GENERATE OUTPUT "${source}.in" CONTENT "${contents}")
  add_custom_command(OUTPUT "${source}" DEPENDS ${program} "${source}.in"
                     COMMAND "${CMAKE_COMMAND}" -E copy "${source}.in" "${source}")
  set_source_files_properties("${source}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
  target_sources(${library} PRIVATE "${source}")
endfunction()

# For programs and libraries that run inside a guest or a VMM: stripped, and never with the sanitizers' runtime.
function(tercet_sandbox_foreign target)
  target_include_directories(${target} PRIVATE "${TERCET_SANDBOX_ROOT}" "${PROJECT_SOURCE_DIR}")
  tercet_enable_warnings(${target})
  target_compile_options(${target} PRIVATE -O2 -fno-sanitize=all ${TERCET_SANDBOX_QUIET})
  target_link_options(${target} PRIVATE -fno-sanitize=all -s)
endfunction()

foreach(part os protocol guest image net remote tls snapshot vm manager cluster api cli)
  add_subdirectory(${part})
endforeach()
