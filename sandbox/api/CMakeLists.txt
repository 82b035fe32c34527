find_package(Boost 1.81 REQUIRED CONFIG)

tercet_sandbox_part(http
  SOURCES encoding.cpp http.cpp http_connection.cpp http_server.cpp http_wire.cpp json.cpp
  LIBRARIES tercet_sandbox_os Boost::headers nlohmann_json::nlohmann_json OpenSSL::Crypto)

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/envd/CMakeLists.txt")
  add_subdirectory(envd)
endif()
