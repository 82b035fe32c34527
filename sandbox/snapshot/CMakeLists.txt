tercet_sandbox_part(
  snapshot
  SOURCES cached_file.cpp compaction.cpp disk.cpp extents.cpp layer.cpp layer_cache.cpp layer_store.cpp seal.cpp
          snapshot.cpp warm_drafts.cpp
  LIBRARIES tercet_sandbox_os tercet_sandbox_remote nlohmann_json::nlohmann_json spdlog::spdlog)
tercet_sandbox_test(storage SOURCES remote_bucket_test.cpp snapshot_cache_test.cpp LIBRARIES tercet_sandbox_snapshot)
