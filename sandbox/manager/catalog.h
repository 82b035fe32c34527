#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "manager/database.h"
#include "manager/records.h"
#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// The durable list of sandboxes, templates and snapshots. Thread-safe. A manifest goes when nothing refers to it.
class Catalog {
 public:
  // An empty file is refused if it `must_exist`, since every stored layer would count as unreferenced.
  explicit Catalog(const std::filesystem::path& file, bool must_exist = false);

  // Both leave out, and log, a record that fails its checksum. Its layers are kept.
  std::vector<SandboxRecord> sandboxes(std::set<std::string>* damaged = nullptr);
  std::vector<SourceRecord> sources(bool with_cached_steps = false);  // newest first
  std::optional<SourceRecord> find_source(const std::string& id_or_name);

  // Stores the record if its generation is the stored one (0 for a new sandbox), and advances that. `head` is needed
  // if the record's head has changed. `source` is committed with it, and refers to the same snapshot.
  void put(SandboxRecord& record, Sync sync, const StoredSnapshot* head = nullptr,
           const SourceRecord* source = nullptr);
  // All or none. Each replaces any of the same id or name, and refers to the snapshot.
  void put(std::vector<SourceRecord> sources, const StoredSnapshot& snapshot);
  void remove_sandbox(const std::string& id);
  void remove_sources(const std::vector<std::string>& ids);

  StoredSnapshot open(const std::string& snapshot, LayerStore& store);
  std::set<std::string> referenced_layers();
  std::int64_t revision();  // differs after any change

 private:
  void insert(const StoredSnapshot& snapshot);
  void insert(const SourceRecord& source);

  std::mutex mutex_;
  Database database_;
};

}  // namespace tercet::sandbox
