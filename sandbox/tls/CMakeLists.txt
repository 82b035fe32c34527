find_package(OpenSSL 3 REQUIRED COMPONENTS SSL)

tercet_sandbox_part(tls
  SOURCES identity.cpp session.cpp tls.cpp
  LIBRARIES tercet_common_http OpenSSL::SSL spdlog::spdlog)

tercet_sandbox_test(tls SOURCES tls_test.cpp LIBRARIES tercet_sandbox_tls)
