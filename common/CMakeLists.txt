# What the sandboxes and the agent share. Headers are included as "common/NAME.h".
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG)

set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# The work is in system calls, so more optimisation would only lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

# Only unity builds share the compiled header, so that others notice a missing #include.
if(CMAKE_UNITY_BUILD)
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(tercet_precompiled OBJECT "${CMAKE_CURRENT_BINARY_DIR}/empty.cc")
  set_target_properties(tercet_precompiled PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(tercet_precompiled PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
  target_precompile_headers(tercet_precompiled PRIVATE precompiled.h)
  # GCC would refuse it wherever GoogleTest's macros are not defined.
  if(TERCET_BUILD_TESTS AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    target_link_libraries(tercet_precompiled PRIVATE GTest::gtest)
    target_precompile_headers(tercet_precompiled PRIVATE <gtest/gtest.h>)
  endif()
endif()

function(tercet_use_precompiled target)
  if(CMAKE_UNITY_BUILD)
    # It serves only code with its own flags, so programs too get -fPIC, in place of -fPIE.
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${target} PRIVATE -fPIC)
    target_precompile_headers(${target} REUSE_FROM tercet_precompiled)
  endif()
endfunction()

add_library(tercet_common STATIC encoding.cpp fd.cpp sha256.cpp signal_watcher.cpp spawn.cpp text.cpp tool.cpp)
target_include_directories(tercet_common PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(tercet_common PUBLIC OpenSSL::Crypto Threads::Threads)
tercet_enable_warnings(tercet_common)
tercet_use_precompiled(tercet_common)
# Designated initialisers leave defaults out, and a unity build makes each source look like a header.
target_compile_options(tercet_common PUBLIC -Wno-missing-field-initializers -Wno-subobject-linkage)

add_library(tercet_common_http STATIC http.cpp http_connection.cpp http_server.cpp http_wire.cpp json.cpp lax_json.cpp)
target_link_libraries(tercet_common_http PUBLIC tercet_common nlohmann_json::nlohmann_json PRIVATE Boost::headers)
tercet_enable_warnings(tercet_common_http)
tercet_use_precompiled(tercet_common_http)
# Beast 1.81 wrongly asserts that an empty chunked body arrives in one piece, so a client could abort a debug build.
target_compile_definitions(tercet_common_http PRIVATE BOOST_DISABLE_ASSERTS)
