#include "memory/document_log.h"

#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kCommitBytes = 4 << 20;

[[noreturn]] void throw_unknown_kind(const Record& record) {
  throw Error(Fault::corrupt,
              "long-term memory holds a record of the kind \"" + record.kind + "\", from a newer Tercet");
}

}  // namespace

Entry entry_for(const DocumentChange& change) {
  const Document& document = change.document;
  if (change.is_deletion) return {0, "forget", dump_json({{"name", document.name}})};
  return {0, "remember", dump_json({{"name", document.name}, {"source", document.source}, {"text", document.text}})};
}

Entry entry_for(const EmbedderRecord& embedder) {
  return {0, "embedder",
          dump_json({{"name", embedder.name}, {"identity", embedder.identity}, {"probe", embedder.probe}})};
}

DocumentChange change_in(const Record& record) {
  if (record.kind != "remember" && record.kind != "forget") throw_unknown_kind(record);
  const Json body = parse_json(record.body);
  return {{body.at("name"), body.value("text", ""), body.value("source", "")}, record.kind == "forget"};
}

EmbedderRecord embedder_in(const Record& record) {
  if (record.kind != "embedder") throw_unknown_kind(record);
  const Json body = parse_json(record.body);
  return {body.at("name"), body.at("identity"), body.at("probe")};
}

void append_to_chain(Store& store, std::string_view chain, std::vector<Entry> entries, Sync sync) {
  if (entries.empty()) return;
  RunWriter writer = store.find_run(chain) ? store.open_run(chain)
                                           : store.create_run({.id = std::string(chain)}, {.sync = Sync::later});
  Batch batch{.sync = Sync::later};
  std::size_t bytes = 0;
  for (Entry& entry : entries) {
    if (bytes >= kCommitBytes) {
      writer.commit(batch);
      batch.entries.clear();
      bytes = 0;
    }
    bytes += entry.body.size();
    batch.entries.push_back(std::move(entry));
  }
  batch.sync = sync;
  writer.commit(batch);
}

}  // namespace tercet::agent
