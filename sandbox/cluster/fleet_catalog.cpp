#include "cluster/fleet_catalog.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "manager/manager.h"
#include "manager/templates.h"

namespace tercet::sandbox {
namespace {

constexpr int kMostCommitAttempts = 32;
constexpr std::chrono::hours kLifeOfEndings{1};

std::string ending_key(const std::string& id) { return "endings/" + id; }

[[noreturn]] void give_up_committing() {
  throw Error(Fault::unavailable, "others keep changing the same names in etcd");
}

std::optional<SandboxRecord> intact_record(const Etcd::Entry& stored) try {
  return SandboxEntry::record_in(stored);
} catch (const std::exception& error) {
  spdlog::error("{}", error.what());
  return std::nullopt;
}

}  // namespace

FleetCatalog::FleetCatalog(Etcd& etcd, std::shared_ptr<Bucket> bucket, Membership& membership)
    : etcd_(etcd), bucket_(std::move(bucket)), membership_(membership), sources_(etcd), depot_(etcd, *bucket_) {}

std::vector<SandboxRecord> FleetCatalog::sandboxes(std::set<std::string>* /*damaged*/) {
  std::vector<std::string> keys = etcd_.names_under(wards_of(membership_.id()));
  std::ranges::transform(keys, keys.begin(), sandbox_key);
  std::vector<SandboxRecord> records;
  for (const Etcd::Entry& stored : etcd_.read_each(keys)) {
    std::optional<SandboxRecord> record = intact_record(stored);
    if (!record || record->info.member != membership_.id()) continue;
    remember(record->info.id, SandboxEntry::decode(stored));
    records.push_back(std::move(*record));
  }
  return records;
}

std::vector<SandboxInfo> FleetCatalog::all_sandboxes() {
  std::vector<SandboxInfo> all;
  etcd_.scan(kSandboxKeys, [&](const Etcd::Entry& stored) {
    if (std::optional<SandboxRecord> record = intact_record(stored)) all.push_back(std::move(record->info));
  });
  return all;
}

std::vector<SourceRecord> FleetCatalog::sources(bool with_cached_steps) {
  std::vector<SourceRecord> all = sources_.all();
  std::erase_if(all, [&](const SourceRecord& source) { return source.is_cached_step() && !with_cached_steps; });
  return all;
}

std::vector<SourceRecord> FleetCatalog::sources_with(SourceField field, const std::string& value) {
  return sources_.with(field, value);
}

StoredSnapshot FleetCatalog::open(const std::string& snapshot, LayerStore& store) {
  return open_snapshot(snapshot, depot_.manifest(snapshot), store);
}

bool FleetCatalog::has_room_elsewhere() const {
  return std::ranges::any_of(membership_.members(),
                             [&](const Member& member) { return member.is_open() && member.id != membership_.id(); });
}

void FleetCatalog::remember(const std::string& id, const SandboxEntry& entry) {
  const std::scoped_lock lock(mutex_);
  holdings_[id] = {entry.epoch, entry.generation, entry.head};
}

void FleetCatalog::forget(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  holdings_.erase(id);
}

SandboxEntry FleetCatalog::next_entry(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  const auto found = holdings_.find(id);
  if (found == holdings_.end()) throw Moved(id);
  Holding& holding = found->second;
  return {holding.epoch, ++holding.generation, membership_.id(), std::exchange(holding.head, "")};
}

// If it does not hold, the outcome has the sandbox's entry.
Etcd::Outcome FleetCatalog::write(const std::string& id, const EtcdChange& change) try {
  return etcd_.transact(change.conditions, change.operations, {Etcd::get(sandbox_key(id))});
} catch (const Error&) {
  doubtful_ = true;
  throw;
}

EtcdChange FleetCatalog::plan(const StoredSnapshot& snapshot, const std::vector<SourceRecord>& sources) {
  const Etcd::Condition stored = depot_.secure(snapshot, *store_);
  EtcdChange change = sources_.plan_put(sources);
  change.conditions.push_back(stored);
  return change;
}

// What the stored entry refers to is safe from the collector. After a commit in doubt, that may be another head.
EtcdChange FleetCatalog::plan_head(SandboxEntry& entry, const SandboxRecord& record, const StoredSnapshot* head,
                                   const SourceRecord* source) {
  if (std::exchange(entry.head, record.head) == record.head && source == nullptr) return {};
  const auto sources = source != nullptr ? std::vector{*source} : std::vector<SourceRecord>();
  return head != nullptr ? plan(*head, sources) : plan(open(record.head, *store_), sources);
}

void FleetCatalog::publish(const SandboxRecord& record, const std::string& owner, const StoredSnapshot& head) {
  const std::string& id = record.info.id;
  const SandboxEntry entry{1, 1, owner, record.head, encode_record(record)};
  for (int attempt = 0; attempt < kMostCommitAttempts; ++attempt) {
    EtcdChange change = plan(head, {});
    change.conditions.insert(change.conditions.end(), {Etcd::absent(sandbox_key(id)), membership_.is_same_term()});
    change.operations = {Etcd::put(sandbox_key(id), entry.encode()), Etcd::put(wards_of(owner) + id)};
    const std::shared_lock lock(acquiring_);
    require_lease();
    if (const Etcd::Outcome outcome = write(id, change); outcome.held || outcome.found.at(0)) {
      if (owner != kNobody) remember(id, entry);
      return;
    }
    depot_.follow_collector();
  }
  give_up_committing();
}

void FleetCatalog::commit(const std::string& id, const std::function<EtcdChange(SandboxEntry&)>& complete) {
  for (int attempt = 0; attempt < kMostCommitAttempts; ++attempt) {
    SandboxEntry entry = next_entry(id);
    const std::vector<Etcd::Condition> is_owner = entry.follows_stored(id);
    const std::uint64_t epoch = entry.epoch;
    EtcdChange change = complete(entry);
    change.conditions.insert(change.conditions.end(), is_owner.begin(), is_owner.end());

    const Etcd::Outcome outcome = write(id, change);
    const bool is_removal = entry.record.empty();
    const std::optional<Etcd::Entry> stored = outcome.held ? std::nullopt : outcome.found.at(0);
    if (outcome.held || (stored ? stored->value == entry.encode() : is_removal)) {
      is_removal || entry.member == kNobody ? forget(id) : remember(id, entry);
      return;
    }
    if (!stored || SandboxEntry::decode(*stored).epoch != epoch) {
      doubtful_ = true;
      throw Error(Fault::unavailable,
                  "sandbox " + id + " is no longer this member's: its epoch " + std::to_string(epoch) + " is stale");
    }
    // Otherwise the collector has moved on, a name has, or a commit from before a restart has arrived after all.
    SandboxEntry latest = SandboxEntry::decode(*stored);
    latest.generation = std::max(latest.generation, entry.generation);
    latest.head.clear();
    remember(id, latest);
    depot_.follow_collector();
  }
  give_up_committing();
}

void FleetCatalog::put(SandboxRecord& record, Sync /*sync*/, const StoredSnapshot* head, const SourceRecord* source) {
  if (record.generation == 0) {
    publish(record, membership_.id(), *head);
  } else {
    commit(record.info.id, [&](SandboxEntry& entry) {
      EtcdChange change = plan_head(entry, record, head, source);
      entry.record = encode_record(record);
      change.operations.push_back(Etcd::put(sandbox_key(record.info.id), entry.encode()));
      return change;
    });
  }
  ++record.generation;
}

void FleetCatalog::put_unowned(const SandboxRecord& record, const StoredSnapshot& head) {
  publish(record, kNobody, head);
}

void FleetCatalog::give_up(const SandboxRecord& record, const std::function<void()>& let_go) try {
  const std::string& id = record.info.id;
  commit(id, [&](SandboxEntry& entry) {
    EtcdChange change = plan_head(entry, record, nullptr, nullptr);
    entry = {entry.epoch + 1, entry.generation, kNobody, record.head, encode_record(record)};
    // A restart forgets that this was sent, and runs the sandbox. So it must not hold in a later term.
    change.conditions.push_back(membership_.is_same_term());
    change.operations = {Etcd::put(sandbox_key(id), entry.encode()), Etcd::erase(wards_of(membership_.id()) + id),
                         Etcd::put(wards_of(kNobody) + id)};
    return change;
  });
  let_go();
} catch (...) {
  forget(record.info.id);
  let_go();
  doubtful_ = true;
  throw;
}

void FleetCatalog::remove_sandbox(const std::string& id, const std::string& ending) {
  EtcdChange change{{}, {Etcd::erase(sandbox_key(id)), Etcd::erase(wards_of(membership_.id()) + id)}};
  if (!ending.empty()) change.operations.push_back(Etcd::put(ending_key(id), ending, etcd_.grant(kLifeOfEndings)));
  commit(id, [&](const SandboxEntry& /*entry*/) { return change; });
}

void FleetCatalog::put(std::vector<SourceRecord> sources, const StoredSnapshot& snapshot) {
  for (SourceRecord& source : sources) source.snapshot = snapshot.id;
  for (int attempt = 0; attempt < kMostCommitAttempts; ++attempt) {
    const EtcdChange change = plan(snapshot, sources);
    if (etcd_.transact(change.conditions, change.operations).held) return;
    depot_.follow_collector();
  }
  give_up_committing();
}

void FleetCatalog::remove_sources(const std::vector<std::string>& ids) {
  for (const std::string& id : ids) sources_.remove(id);
}

Etcd::Entry FleetCatalog::look_up(const std::string& id) {
  std::string ending = "sandbox " + id + " was not found";
  if (is_id(id)) {
    const auto found = etcd_.transact({}, {Etcd::get(sandbox_key(id)), Etcd::get(ending_key(id))}).found;
    if (const auto& entry = found.at(0)) return *entry;
    if (const auto& told = found.at(1)) ending = told->value;
  }
  throw Error(Fault::not_found, ending);
}

bool FleetCatalog::remove_if_damaged(const std::string& id) {
  const Etcd::Entry seen = look_up(id);
  if (intact_record(seen)) return false;
  std::vector erasures{Etcd::erase(seen.key), Etcd::erase(wards_of(kNobody) + id)};
  for (const Member& member : membership_.members()) erasures.push_back(Etcd::erase(wards_of(member.id) + id));
  return etcd_.transact({Etcd::unchanged(seen.key, seen.revision)}, erasures).held;
}

bool FleetCatalog::take(const std::string& id, const Etcd::Entry& seen) {
  SandboxEntry entry = SandboxEntry::decode(seen);
  const std::string former = std::exchange(entry.member, membership_.id());
  ++entry.epoch;
  EtcdChange change{{Etcd::unchanged(seen.key, seen.revision), membership_.is_same_term()},
                    {Etcd::put(seen.key, entry.encode()), Etcd::put(wards_of(entry.member) + id)}};
  if (former != entry.member) {
    change.conditions.push_back(Etcd::absent(Membership::lease_key(former)));
    change.operations.push_back(Etcd::erase(wards_of(former) + id));
  }
  const Etcd::Outcome outcome = write(id, change);
  if (!outcome.held && outcome.found.at(0).value_or(Etcd::Entry()).value != entry.encode()) return false;
  remember(id, entry);
  return true;
}

std::set<std::string> FleetCatalog::disagreements() {
  std::set<std::string> ids;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, holding] : holdings_) ids.insert(id);
  }
  for (std::string& id : etcd_.names_under(wards_of(membership_.id())))
    if (ids.erase(id) == 0) ids.insert(std::move(id));
  return ids;
}

}  // namespace tercet::sandbox
