find_package(LibArchive REQUIRED)

tercet_sandbox_part(image
  SOURCES apt.cpp archive.cpp guest_system.cpp kernel.cpp sha256.cpp workspace.cpp
  LIBRARIES tercet_sandbox_os LibArchive::LibArchive OpenSSL::Crypto nlohmann_json::nlohmann_json)
