#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "cluster/depot.h"
#include "cluster/membership.h"
#include "cluster/sandbox_entry.h"
#include "cluster/source_table.h"
#include "manager/catalog.h"

namespace tercet::sandbox {

// Records in etcd, over snapshots in the bucket. A commit returns once both have it.
class FleetCatalog final : public SharedCatalog {
 public:
  FleetCatalog(Etcd& etcd, std::shared_ptr<Bucket> bucket, Membership& membership);

  std::vector<SandboxRecord> sandboxes(std::set<std::string>* damaged = nullptr) override;
  std::vector<SourceRecord> sources(bool with_cached_steps = false) override;
  std::vector<SourceRecord> sources_with(SourceField field, const std::string& value) override;
  std::optional<SourceRecord> find_source(const std::string& id_or_name) override { return sources_.find(id_or_name); }
  void put(SandboxRecord& record, Sync sync, const StoredSnapshot* head = nullptr,
           const SourceRecord* source = nullptr) override;
  void put(std::vector<SourceRecord> sources, const StoredSnapshot& snapshot) override;
  void remove_sandbox(const std::string& id, const std::string& ending = "") override;
  void remove_sources(const std::vector<std::string>& ids) override;
  StoredSnapshot open(const std::string& snapshot, LayerStore& store) override;
  void collect_layers(LayerStore& store) override { store.trim(); }

  std::shared_ptr<Bucket> bucket() const override { return bucket_; }
  void upload_from(LayerStore& store) override { store_ = &store; }
  bool is_sure() const override { return membership_.is_sure(); }
  bool has_room_elsewhere() const override;
  std::vector<SandboxInfo> all_sandboxes() override;
  void put_unowned(const SandboxRecord& record, const StoredSnapshot& head) override;
  void give_up(const SandboxRecord& record, const std::function<void()>& let_go) override;

  // Fault::not_found says how it ended, if that is known.
  Etcd::Entry look_up(const std::string& id);
  bool remove_if_damaged(const std::string& id);  // whoever's it is, since no member can take it
  // Makes the sandbox this member's in a new epoch. False if it has changed since, or another owner has a lease.
  bool take(const std::string& id, const Etcd::Entry& seen);
  void forget(const std::string& id);

  // The sandboxes on whose owner etcd and this member disagree.
  std::set<std::string> disagreements();
  bool has_doubts() { return doubtful_.exchange(false); }  // since the last call: a write may or may not have held
  // Held by whoever makes a sandbox this member's, until it is known here as such.
  std::shared_mutex& acquiring() { return acquiring_; }
  Depot& depot() { return depot_; }

 private:
  struct Holding {
    std::uint64_t epoch = 1;
    std::uint64_t generation = 0;
    std::string head;  // empty unless it is known to be the stored one
  };

  Etcd::Outcome write(const std::string& id, const EtcdChange& change);
  EtcdChange plan(const StoredSnapshot& snapshot, const std::vector<SourceRecord>& sources);
  EtcdChange plan_head(SandboxEntry& entry, const SandboxRecord& record, const StoredSnapshot* head,
                       const SourceRecord* source);
  SandboxEntry next_entry(const std::string& id);
  void remember(const std::string& id, const SandboxEntry& entry);
  void publish(const SandboxRecord& record, const std::string& owner, const StoredSnapshot& head);
  // `complete` fills in the entry, and adds what is to happen to it.
  void commit(const std::string& id, const std::function<EtcdChange(SandboxEntry&)>& complete);

  Etcd& etcd_;
  const std::shared_ptr<Bucket> bucket_;
  Membership& membership_;
  SourceTable sources_;
  Depot depot_;
  LayerStore* store_ = nullptr;
  std::shared_mutex acquiring_;
  std::atomic<bool> doubtful_ = false;
  std::mutex mutex_;
  std::map<std::string, Holding> holdings_;
};

}  // namespace tercet::sandbox
