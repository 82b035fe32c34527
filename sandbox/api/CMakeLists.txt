find_package(prometheus-cpp REQUIRED CONFIG)

add_subdirectory(envd)
add_subdirectory(page)

tercet_sandbox_part(api
  SOURCES api.cpp control_plane.cpp credentials.cpp forwarding.cpp guest_address.cpp listing.cpp member_routes.cpp
          member_stream.cpp metrics.cpp proxy.cpp replies.cpp reply_cache.cpp requests.cpp routes.cpp
          latency_history.cpp signers.cpp template_routes.cpp usage_routes.cpp watch_routes.cpp
  LIBRARIES tercet_sandbox_envd tercet_common_http tercet_sandbox_cluster tercet_sandbox_tls prometheus-cpp::core
            tercet_sandbox_page spdlog::spdlog)

tercet_sandbox_test(api
  SOURCES api_control_test.cpp api_http_test.cpp api_latency_test.cpp api_proxy_test.cpp
  LIBRARIES tercet_sandbox_api)
if(TERCET_BUILD_TESTS)
  target_compile_definitions(tercet_sandbox_api_test
                             PRIVATE TERCET_OPENAPI_FILE="${CMAKE_CURRENT_SOURCE_DIR}/openapi.yaml")
endif()
