find_package(Boost 1.81 REQUIRED CONFIG)

tercet_sandbox_part(http
  SOURCES encoding.cpp http.cpp http_connection.cpp http_server.cpp http_wire.cpp json.cpp
  LIBRARIES tercet_sandbox_os Boost::headers nlohmann_json::nlohmann_json OpenSSL::Crypto)

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/envd/CMakeLists.txt")
  add_subdirectory(envd)
endif()

if("manager" IN_LIST TERCET_SANDBOX_PARTS OR "cli" IN_LIST TERCET_SANDBOX_PARTS)
  find_package(prometheus-cpp REQUIRED CONFIG)
  tercet_sandbox_part(api
    SOURCES api.cpp control_plane.cpp credentials.cpp guest_address.cpp listing.cpp metrics.cpp proxy.cpp replies.cpp
            reply_cache.cpp requests.cpp routes.cpp
    LIBRARIES tercet_sandbox_envd tercet_sandbox_http tercet_sandbox_manager prometheus-cpp::core spdlog::spdlog)
endif()
