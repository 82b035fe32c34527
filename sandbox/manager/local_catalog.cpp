#include "manager/local_catalog.h"

#include <spdlog/spdlog.h>

#include "common/error.h"
#include "common/sha256.h"

namespace tercet::sandbox {
namespace {

constexpr const char* kSchema = R"(
  CREATE TABLE snapshots (id TEXT PRIMARY KEY, manifest TEXT NOT NULL);
  CREATE TABLE snapshot_layers (
    snapshot TEXT NOT NULL REFERENCES snapshots ON DELETE CASCADE, layer TEXT NOT NULL,
    PRIMARY KEY (snapshot, layer)) WITHOUT ROWID;
  CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY, generation INTEGER NOT NULL, snapshot TEXT NOT NULL REFERENCES snapshots,
    record TEXT NOT NULL, checksum TEXT NOT NULL);
  CREATE TABLE sources (
    id TEXT PRIMARY KEY, name TEXT UNIQUE, snapshot TEXT NOT NULL REFERENCES snapshots,
    record TEXT NOT NULL, checksum TEXT NOT NULL);
  CREATE INDEX sandboxes_by_snapshot ON sandboxes (snapshot);
  CREATE INDEX sources_by_snapshot ON sources (snapshot);
  PRAGMA user_version = 1;
)";

// Triggers of this connection only, so that they are no part of the stored format.
constexpr const char* kTriggers = R"(
  CREATE TEMP VIEW unreferenced AS SELECT id FROM snapshots
    WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot = snapshots.id)
      AND NOT EXISTS (SELECT 1 FROM sources WHERE snapshot = snapshots.id);
  CREATE TEMP TRIGGER head_moved AFTER UPDATE ON sandboxes BEGIN
    DELETE FROM snapshots WHERE id = (SELECT id FROM unreferenced WHERE id = OLD.snapshot); END;
  CREATE TEMP TRIGGER sandbox_removed AFTER DELETE ON sandboxes BEGIN
    DELETE FROM snapshots WHERE id = (SELECT id FROM unreferenced WHERE id = OLD.snapshot); END;
  CREATE TEMP TRIGGER source_removed AFTER DELETE ON sources BEGIN
    DELETE FROM snapshots WHERE id = (SELECT id FROM unreferenced WHERE id = OLD.snapshot); END;
)";

std::string row_checksum(const std::string& snapshot, const std::string& record) {
  return sha256_hex(snapshot + record);
}

// Rows begin with id, snapshot, record, checksum.
bool row_is_intact(const Database::Row& row) {
  if (row_checksum(row[1], row[2]) == row[3]) return true;
  spdlog::error("the catalog's record of {} fails its checksum", row[0]);
  return false;
}

SourceRecord source_of_row(const Database::Row& row) {
  SourceRecord source = decode_source(row[2]);
  source.snapshot = row[1];
  return source;
}

}  // namespace

LocalCatalog::LocalCatalog(const std::filesystem::path& file, bool must_exist) : database_(file) {
  const std::string version = database_.query("PRAGMA user_version").at(0).at(0);
  if (version == "0" && must_exist)
    throw Error(Fault::corrupt,
                file.string() + " is empty, but layers are stored beside it. Restore it, and any -wal file");
  if (version == "0")
    database_.transaction(Sync::now, [&] { database_.script(kSchema); });
  else if (version != "1" && version != "2" && version != "3")
    throw Error(Fault::corrupt, file.string() + " has format version " + version + ", and this release reads 1 to 3");
  database_.script(kTriggers);
}

std::vector<SandboxRecord> LocalCatalog::sandboxes(std::set<std::string>* damaged) {
  const std::scoped_lock lock(mutex_);
  std::vector<SandboxRecord> records;
  for (const auto& row :
       database_.query("SELECT id, snapshot, record, checksum, generation FROM sandboxes ORDER BY rowid")) {
    if (!row_is_intact(row)) {
      if (damaged != nullptr) damaged->insert(row[0]);
      continue;
    }
    SandboxRecord& record = records.emplace_back(decode_sandbox(row[2]));
    record.head = row[1];
    record.generation = std::stoll(row[4]);
  }
  return records;
}

std::vector<SourceRecord> LocalCatalog::sources(bool with_cached_steps) {
  const std::scoped_lock lock(mutex_);
  std::vector<SourceRecord> records;
  for (const auto& row : database_.query(
           "SELECT id, snapshot, record, checksum FROM sources WHERE substr(id, 1, 1) != ? ORDER BY rowid DESC",
           {with_cached_steps ? "-" : std::string(1, kCachedStepPrefix)}))
    if (row_is_intact(row)) records.push_back(source_of_row(row));
  return records;
}

std::vector<SourceRecord> LocalCatalog::sources_with(SourceField field, const std::string& value) {
  std::vector<SourceRecord> records = sources(true);
  std::erase_if(records, [&](const SourceRecord& record) { return value.empty() || record.value_of(field) != value; });
  return records;
}

std::optional<SourceRecord> LocalCatalog::find_source(const std::string& id_or_name) {
  const std::scoped_lock lock(mutex_);
  const auto rows = database_.query(
      "SELECT id, snapshot, record, checksum FROM sources WHERE id = ?1 OR name = ?1 ORDER BY id = ?1 DESC",
      {id_or_name});
  if (rows.empty()) return std::nullopt;
  if (!row_is_intact(rows[0])) throw Error(Fault::corrupt, "the record of " + id_or_name + " fails its checksum");
  return source_of_row(rows[0]);
}

void LocalCatalog::require_version(int least) {
  if (least > 1 && std::stoi(database_.query("PRAGMA user_version").at(0).at(0)) < least)
    database_.script(("PRAGMA user_version = " + std::to_string(least)).c_str());
}

void LocalCatalog::insert(const StoredSnapshot& snapshot) {
  if (!database_.query("SELECT 1 FROM snapshots WHERE id = ?", {snapshot.id}).empty()) return;
  database_.query("INSERT INTO snapshots VALUES (?, ?)", {snapshot.id, snapshot.manifest});
  for (const std::string& layer : snapshot.layers)
    database_.query("INSERT INTO snapshot_layers VALUES (?, ?)", {snapshot.id, layer});
}

void LocalCatalog::insert(const SourceRecord& source) {
  const std::string text = encode_record(source);
  // A release that reads only version 1 would take a built template for a bare image, and might replace it with one.
  if (!source.info.build.template_id.empty()) require_version(2);
  // The new row comes first, since the one that it replaces may be all that holds their common manifest.
  database_.query("INSERT INTO sources VALUES (?, NULL, ?, ?, ?)",
                  {source.info.id, source.snapshot, text, row_checksum(source.snapshot, text)});
  if (source.info.name.empty()) return;
  database_.query("DELETE FROM sources WHERE name = ?", {source.info.name});
  database_.query("UPDATE sources SET name = ? WHERE id = ?", {source.info.name, source.info.id});
}

void LocalCatalog::put(SandboxRecord& record, Sync sync, const StoredSnapshot* head, const SourceRecord* source) {
  const std::string text = encode_record(record);
  const std::string checksum = row_checksum(record.head, text);
  const std::string generation = std::to_string(record.generation);
  const std::scoped_lock lock(mutex_);
  database_.transaction(sync, [&] {
    require_version(catalog_version_for(record));
    if (head != nullptr) insert(*head);
    if (source != nullptr) insert(*source);
    const char* sql = record.generation == 0
                          ? "INSERT INTO sandboxes VALUES (?1, ?2 + 1, ?3, ?4, ?5) RETURNING id"
                          : "UPDATE sandboxes SET generation = ?2 + 1, snapshot = ?3, record = ?4, checksum = ?5 "
                            "WHERE id = ?1 AND generation = ?2 RETURNING id";
    if (database_.query(sql, {record.info.id, generation, record.head, text, checksum}).empty())
      throw Error(Fault::conflict, "sandbox " + record.info.id + " has been changed by someone else");
  });
  ++record.generation;
}

void LocalCatalog::put(std::vector<SourceRecord> sources, const StoredSnapshot& snapshot) {
  const std::scoped_lock lock(mutex_);
  database_.transaction(Sync::now, [&] {
    for (SourceRecord& source : sources) {
      source.snapshot = snapshot.id;
      database_.query("DELETE FROM sources WHERE id = ?", {source.info.id});  // which may take the manifest with it
      insert(snapshot);
      insert(source);
    }
  });
}

// Removals are synced because layers are collected after them.
void LocalCatalog::remove_sandbox(const std::string& id, const std::string& /*ending*/) {
  const std::scoped_lock lock(mutex_);
  database_.transaction(Sync::now, [&] { database_.query("DELETE FROM sandboxes WHERE id = ?", {id}); });
}

void LocalCatalog::remove_sources(const std::vector<std::string>& ids) {
  const std::scoped_lock lock(mutex_);
  database_.transaction(Sync::now, [&] {
    for (const std::string& id : ids) database_.query("DELETE FROM sources WHERE id = ?", {id});
  });
}

StoredSnapshot LocalCatalog::open(const std::string& snapshot, LayerStore& store) {
  std::unique_lock lock(mutex_);
  auto rows = database_.query("SELECT manifest FROM snapshots WHERE id = ?", {snapshot});
  lock.unlock();
  if (rows.empty()) throw Error(Fault::not_found, "the snapshot has just been removed");
  return open_snapshot(snapshot, std::move(rows[0][0]), store);
}

std::set<std::string> LocalCatalog::referenced_layers() {
  const std::scoped_lock lock(mutex_);
  std::set<std::string> layers;
  for (auto& row : database_.query("SELECT DISTINCT layer FROM snapshot_layers")) layers.insert(std::move(row[0]));
  return layers;
}

void LocalCatalog::collect_layers(LayerStore& store) {
  std::unique_lock lock(mutex_);
  const std::int64_t changes = database_.total_changes();
  lock.unlock();
  if (changes != collected_at_ && !store.collect([&] { return referenced_layers(); })) collected_at_ = changes;
}

}  // namespace tercet::sandbox
