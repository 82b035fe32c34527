find_package(Boost 1.81 REQUIRED CONFIG)
find_package(ZLIB REQUIRED)

tercet_sandbox_part(envd
  SOURCES connect.cpp download.cpp envd.cpp filesystem_service.cpp guest_exchange.cpp gzip.cpp multipart.cpp
          process_service.cpp upload.cpp
  LIBRARIES tercet_common_http tercet_sandbox_manager Boost::headers ZLIB::ZLIB)

tercet_sandbox_test(envd SOURCES envd_body_test.cpp LIBRARIES tercet_sandbox_envd)
