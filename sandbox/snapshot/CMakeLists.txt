tercet_sandbox_part(
  snapshot
  SOURCES compaction.cpp disk.cpp extents.cpp layer.cpp layer_store.cpp snapshot.cpp warm_drafts.cpp
  LIBRARIES tercet_sandbox_os tercet_sandbox_remote nlohmann_json::nlohmann_json)
