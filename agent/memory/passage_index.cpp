#include "memory/passage_index.h"

#include <cstring>

#include "memory/chain.h"
#include "memory/document_log.h"

namespace tercet::agent {
namespace {

constexpr const char* kIndexSchema = R"(
CREATE TABLE progress (position INTEGER NOT NULL, hash BLOB NOT NULL, revision INTEGER NOT NULL, has_unused INTEGER NOT NULL);
INSERT INTO progress VALUES (0, '', 1, 0);
CREATE TABLE documents (
  position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, source TEXT NOT NULL, digest INTEGER NOT NULL,
  bytes INTEGER NOT NULL, waiting INTEGER NOT NULL);
CREATE INDEX documents_by_source ON documents (source);
CREATE INDEX documents_waiting ON documents (position) WHERE waiting;
CREATE TABLE passages (label INTEGER NOT NULL UNIQUE, checksum INTEGER NOT NULL, text TEXT NOT NULL, vector BLOB NOT NULL);
CREATE TABLE uses (
  label INTEGER NOT NULL, document INTEGER NOT NULL, line INTEGER NOT NULL, PRIMARY KEY (label, document)) WITHOUT ROWID;
CREATE INDEX uses_by_document ON uses (document);
)";

std::vector<std::string> first_column(SqlRows rows) {
  std::vector<std::string> values;
  while (rows.next()) values.push_back(rows.text(0));
  return values;
}

}  // namespace

PassageIndex::PassageIndex(const std::filesystem::path& folder)
    : database_(folder / "index.db", "No document is lost: `tercet agent remember --rebuild` makes the index again") {
  if (database_.integer("SELECT count(*) FROM sqlite_master") == 0)
    database_.transaction(Sync::later, [&] { database_.script(kIndexSchema); });
}

bool PassageIndex::has_followed(const RunInfo& chain) {
  SqlRows progress = database_.query("SELECT position, hash FROM progress");
  return progress.next() && progress.integer(0) == chain.position &&
         (chain.position == 0 || progress.bytes(1) == chain.hash);
}

void PassageIndex::delete_document(const std::string& name) {
  const std::int64_t position = database_.integer("SELECT position FROM documents WHERE name = ?", name);
  if (position == 0) return;
  database_.execute("DELETE FROM documents WHERE position = ?", position);
  database_.execute("DELETE FROM uses WHERE document = ?", position);
  database_.execute("UPDATE progress SET has_unused = 1, revision = revision + 1");
}

void PassageIndex::follow(const Store& store, const RunInfo& chain) {
  database_.transaction(Sync::later, [&] {
    std::int64_t position = database_.integer("SELECT position FROM progress");
    std::string hash = first_column(database_.query("SELECT max(hash) FROM progress")).front();
    // The index is ahead of the log after a power cut, or once the store was restored from a backup.
    if (position > chain.position || (position > 0 && store.record(chain.id, position).hash != hash)) {
      database_.script(
          "DELETE FROM documents; DELETE FROM uses; UPDATE progress SET has_unused = 1, revision = revision + 1");
      position = 0;
    }
    const auto take = [&](const Record& record) {
      const auto [document, is_deletion] = change_in(record);
      delete_document(document.name);
      if (!is_deletion)
        database_.execute("INSERT INTO documents VALUES (?, ?, ?, ?, ?, 1)", record.position, document.name,
                          document.source, short_hash(document.text), std::ssize(document.text));
      position = record.position;
      hash = record.hash;
    };
    if (chain.position > 0) store.read(chain.id, take, position);
    database_.execute("UPDATE progress SET position = ?, hash = ?", position, Blob{hash});
  });
}

PassageIndex::Match PassageIndex::compare(const Document& document) {
  SqlRows row = database_.query("SELECT digest, source FROM documents WHERE name = ?", document.name);
  if (!row.next()) return Match::absent;
  return row.integer(0) == short_hash(document.text) && row.bytes(1) == document.source ? Match::same
                                                                                        : Match::different;
}

std::vector<std::string> PassageIndex::names_from(const std::string& source) {
  return first_column(database_.query("SELECT name FROM documents WHERE source = ?", source));
}

std::vector<std::string> PassageIndex::names_matching(const std::string& name_source_or_folder) {
  if (name_source_or_folder.empty()) return {};
  // '0' is the character after '/'.
  return first_column(database_.query(
      "SELECT name FROM documents WHERE name = ?1 OR source = ?1 OR (source > ?1 || '/' AND source < ?1 || '0')",
      name_source_or_folder));
}

std::vector<DocumentInfo> PassageIndex::documents() {
  SqlRows rows = database_.query(
      "SELECT name, bytes, (SELECT count(*) FROM uses WHERE document = position), waiting FROM documents ORDER BY "
      "name");
  std::vector<DocumentInfo> all;
  while (rows.next()) all.push_back({rows.text(0), rows.integer(1), rows.integer(2), rows.integer(3) == 0});
  return all;
}

bool PassageIndex::is_empty() { return database_.integer("SELECT EXISTS (SELECT 1 FROM documents)") == 0; }

std::int64_t PassageIndex::count_waiting() { return database_.integer("SELECT count(*) FROM documents WHERE waiting"); }

std::int64_t PassageIndex::next_waiting(std::int64_t after) {
  return database_.integer(
      "SELECT position FROM documents INDEXED BY documents_waiting WHERE waiting AND position > ? ORDER BY position",
      after);
}

bool PassageIndex::has_vector(std::string_view text) {
  return database_.integer("SELECT count(*) FROM passages WHERE label = ?", short_hash(text)) != 0;
}

void PassageIndex::add_vectors(const std::vector<std::string>& texts, const std::vector<Embedding>& vectors) {
  database_.transaction(Sync::later, [&] {
    for (std::size_t index = 0; index < texts.size(); ++index) {
      const std::string_view bytes(reinterpret_cast<const char*>(vectors[index].data()),
                                   vectors[index].size() * sizeof(float));
      database_.execute("INSERT INTO passages VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", short_hash(texts[index]),
                        short_hash(bytes), texts[index], Blob{bytes});
    }
  });
}

void PassageIndex::publish(const std::vector<SplitDocument>& documents) {
  database_.transaction(Sync::later, [&] {
    for (const SplitDocument& document : documents) {
      // Another process may have deleted it meanwhile.
      if (database_.execute("UPDATE documents SET waiting = 0 WHERE position = ?", document.position) == 0) continue;
      for (const Passage& passage : document.passages)
        database_.execute("INSERT INTO uses VALUES (?, ?, ?) ON CONFLICT DO NOTHING", short_hash(passage.text),
                          document.position, passage.line);
    }
    database_.execute("UPDATE progress SET revision = revision + 1");
  });
}

void PassageIndex::drop_unused_vectors() {
  if (database_.integer("SELECT has_unused FROM progress") == 0) return;
  database_.transaction(Sync::later, [&] {
    if (next_waiting(0) != 0) return;
    database_.execute("DELETE FROM passages WHERE label IN (SELECT label FROM passages EXCEPT SELECT label FROM uses)");
    database_.execute("UPDATE progress SET has_unused = 0");
  });
}

std::int64_t PassageIndex::revision() { return database_.integer("SELECT revision FROM progress"); }

std::vector<std::int64_t> PassageIndex::labels_in_use() {
  std::vector<std::int64_t> labels;
  for (SqlRows rows = database_.query("SELECT DISTINCT label FROM uses"); rows.next();)
    labels.push_back(rows.integer(0));
  return labels;
}

std::optional<PassageIndex::Stored> PassageIndex::find(std::int64_t label) {
  SqlRows row = database_.query("SELECT checksum, text, vector FROM passages WHERE label = ?", label);
  if (!row.next()) return std::nullopt;
  const std::string_view bytes = row.bytes(2);
  if (short_hash(bytes) != row.integer(0) || short_hash(row.bytes(1)) != label)
    database_.throw_damaged("a passage does not match its checksum");
  Stored stored{row.text(1), Embedding(bytes.size() / sizeof(float))};
  std::memcpy(stored.vector.data(), bytes.data(), stored.vector.size() * sizeof(float));
  return stored;
}

bool PassageIndex::locate(std::int64_t label, Recalled& passage) {
  SqlRows row = database_.query(
      "SELECT name, line FROM uses JOIN documents ON position = document WHERE label = ? ORDER BY document DESC",
      label);
  if (!row.next()) return false;
  passage.document = row.text(0);
  passage.line = row.integer(1);
  return true;
}

}  // namespace tercet::agent
