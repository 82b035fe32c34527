tercet_sandbox_part(
  snapshot
  SOURCES compaction.cpp disk.cpp extents.cpp layer.cpp layer_store.cpp sha256.cpp snapshot.cpp
  LIBRARIES tercet_sandbox_os OpenSSL::Crypto nlohmann_json::nlohmann_json)
