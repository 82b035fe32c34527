#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "manager/catalog.h"

namespace tercet::sandbox {

// A single server's catalog, in SQLite. Each record has a checksum.
class LocalCatalog final : public Catalog {
 public:
  // An empty file is refused if it `must_exist`, since every stored layer would count as unreferenced.
  explicit LocalCatalog(const std::filesystem::path& file, bool must_exist = false);

  std::vector<SandboxRecord> sandboxes(std::set<std::string>* damaged = nullptr) override;
  std::vector<SourceRecord> sources(bool with_cached_steps = false) override;
  std::vector<SourceRecord> sources_with(SourceField field, const std::string& value) override;
  std::optional<SourceRecord> find_source(const std::string& id_or_name) override;

  void put(SandboxRecord& record, Sync sync, const StoredSnapshot* head = nullptr,
           const SourceRecord* source = nullptr) override;
  void put(std::vector<SourceRecord> sources, const StoredSnapshot& snapshot) override;
  void remove_sandbox(const std::string& id, const std::string& ending = "") override;
  void remove_sources(const std::vector<std::string>& ids) override;

  StoredSnapshot open(const std::string& snapshot, LayerStore& store) override;
  void collect_layers(LayerStore& store) override;
  std::set<std::string> referenced_layers();

 private:
  void require_version(int least);
  void insert(const StoredSnapshot& snapshot);
  void insert(const SourceRecord& source);

  std::mutex mutex_;
  Database database_;
  std::int64_t collected_at_ = -1;  // the count of changes when no unreferenced layer was left
};

}  // namespace tercet::sandbox
