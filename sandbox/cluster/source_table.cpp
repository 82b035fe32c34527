#include "cluster/source_table.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <map>

#include "common/sha256.h"
#include "manager/templates.h"

namespace tercet::sandbox {
namespace {

constexpr std::array kIndexedFields{SourceField::template_id, SourceField::build_name, SourceField::image_digest};

// Hashed, since a user's text may hold slashes, and be long.
std::string key_word(const std::string& text) { return sha256_hex(text).substr(0, 32); }
std::string name_key(const std::string& name) { return "names/" + key_word(name); }

std::string index_prefix(SourceField field, const std::string& value) {
  return std::array{"by-template/", "by-build-name/", "by-image/"}.at(static_cast<std::size_t>(field)) +
         key_word(value) + '/';
}

std::map<std::string, std::string> keys_of_source(const SourceRecord& source) {
  std::map<std::string, std::string> keys{
      {kSourceKeys + source.info.id, source.snapshot + ' ' + encode_record(source)}};
  if (!source.info.name.empty()) keys[name_key(source.info.name)] = source.info.id;
  for (const SourceField field : kIndexedFields)
    if (!source.value_of(field).empty()) keys[index_prefix(field, source.value_of(field)) + source.info.id] = "";
  return keys;
}

SourceRecord source_in(const Etcd::Entry& stored) try {
  const std::string snapshot = SourceTable::snapshot_in(stored);
  SourceRecord source = decode_source(stored.value.substr(snapshot.size()));
  source.snapshot = snapshot;
  return source;
} catch (const std::exception&) {
  throw Error(Fault::corrupt, "etcd's value for " + stored.key + " is damaged");
}

std::vector<SourceRecord> intact_sources_newest_first(std::vector<Etcd::Entry> entries) {
  std::ranges::sort(entries, std::greater(), &Etcd::Entry::revision);
  std::vector<SourceRecord> sources;
  for (const Etcd::Entry& entry : entries) {
    try {
      sources.push_back(source_in(entry));
    } catch (const Error& error) {
      spdlog::error("{}", error.what());
    }
  }
  return sources;
}

}  // namespace

std::string SourceTable::snapshot_in(const Etcd::Entry& stored) {
  return stored.value.substr(0, stored.value.find(' '));
}

std::vector<SourceRecord> SourceTable::all() const {
  std::vector<Etcd::Entry> entries;
  etcd_.scan(kSourceKeys, [&](Etcd::Entry entry) { entries.push_back(std::move(entry)); });
  return intact_sources_newest_first(std::move(entries));
}

std::vector<SourceRecord> SourceTable::with(SourceField field, const std::string& value) const {
  std::vector<std::string> keys = etcd_.names_under(index_prefix(field, value));
  for (std::string& key : keys) key.insert(0, kSourceKeys);
  std::vector<SourceRecord> sources = intact_sources_newest_first(etcd_.read_each(keys));
  std::erase_if(sources, [&](const SourceRecord& source) { return source.value_of(field) != value; });
  return sources;
}

std::optional<SourceRecord> SourceTable::find(const std::string& id_or_name) const {
  if (id_or_name.empty()) return std::nullopt;
  if (is_id(id_or_name))
    if (const auto stored = etcd_.read(kSourceKeys + id_or_name)) return source_in(*stored);
  // Between the two reads the name may move on.
  for (std::int64_t seen = 0;;) {
    const std::optional<Etcd::Entry> name = etcd_.read(name_key(id_or_name));
    if (!name || std::exchange(seen, name->revision) == name->revision) return std::nullopt;
    if (const auto stored = etcd_.read(kSourceKeys + name->value)) return source_in(*stored);
  }
}

EtcdChange SourceTable::plan_put(const std::vector<SourceRecord>& sources) const {
  std::map<std::string, std::string> written;
  std::map<std::string, std::int64_t> names;
  std::vector<std::string> name_keys;
  std::vector<std::string> replaced;
  for (const SourceRecord& source : sources) {
    written.merge(keys_of_source(source));
    replaced.push_back(kSourceKeys + source.info.id);
    if (!source.info.name.empty()) names[name_keys.emplace_back(name_key(source.info.name))] = 0;
  }
  for (const Etcd::Entry& name : etcd_.read_each(name_keys)) {
    names[name.key] = name.revision;
    replaced.push_back(kSourceKeys + name.value);
  }

  EtcdChange change;
  for (const auto& [key, revision] : names) change.conditions.push_back(Etcd::unchanged(key, revision));
  for (const SourceRecord& old : intact_sources_newest_first(etcd_.read_each(replaced)))
    for (const auto& [key, value] : keys_of_source(old))
      if (!written.contains(key)) change.operations.push_back(Etcd::erase(key));
  for (auto& [key, value] : written) change.operations.push_back(Etcd::put(key, std::move(value)));
  return change;
}

void SourceTable::remove(const std::string& id) const {
  while (const std::optional<Etcd::Entry> stored = etcd_.read(kSourceKeys + id)) {
    std::vector<Etcd::Operation> operations;
    for (const auto& [key, value] : keys_of_source(source_in(*stored))) operations.push_back(Etcd::erase(key));
    if (etcd_.transact({Etcd::unchanged(stored->key, stored->revision)}, operations).held) return;
  }
}

}  // namespace tercet::sandbox
