find_package(Boost 1.81 REQUIRED CONFIG)

tercet_sandbox_part(http
  SOURCES encoding.cpp http.cpp http_connection.cpp http_server.cpp http_wire.cpp json.cpp
  LIBRARIES tercet_sandbox_os Boost::headers nlohmann_json::nlohmann_json OpenSSL::Crypto)
# Beast 1.81 wrongly asserts that an empty chunked body arrives in one piece, so a client could abort a debug build.
target_compile_definitions(tercet_sandbox_http PRIVATE BOOST_DISABLE_ASSERTS)

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/envd/CMakeLists.txt")
  add_subdirectory(envd)
endif()

if("manager" IN_LIST TERCET_SANDBOX_PARTS OR "cli" IN_LIST TERCET_SANDBOX_PARTS)
  find_package(prometheus-cpp REQUIRED CONFIG)
  tercet_sandbox_part(api
    SOURCES api.cpp control_plane.cpp credentials.cpp guest_address.cpp listing.cpp metrics.cpp proxy.cpp replies.cpp
            reply_cache.cpp requests.cpp routes.cpp
    LIBRARIES tercet_sandbox_envd tercet_sandbox_http tercet_sandbox_manager prometheus-cpp::core spdlog::spdlog)

  tercet_sandbox_test(api
    SOURCES api_control_test.cpp api_http_test.cpp api_proxy_test.cpp
    LIBRARIES tercet_sandbox_api)
  if(TERCET_BUILD_TESTS)
    target_compile_definitions(tercet_sandbox_api_test
                               PRIVATE TERCET_OPENAPI_FILE="${CMAKE_CURRENT_SOURCE_DIR}/openapi.yaml")
  endif()
endif()
