#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/error.h"
#include "manager/database.h"
#include "manager/records.h"
#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// The durable list of sandboxes, templates and snapshots. Thread-safe. A manifest goes when nothing refers to it.
class Catalog {
 public:
  virtual ~Catalog() = default;

  // This server's own. Both leave out, and log, a record that is damaged. Its layers are kept.
  virtual std::vector<SandboxRecord> sandboxes(std::set<std::string>* damaged = nullptr) = 0;
  virtual std::vector<SourceRecord> sources(bool with_cached_steps = false) = 0;                    // newest first
  virtual std::vector<SourceRecord> sources_with(SourceField field, const std::string& value) = 0;  // steps too
  virtual std::optional<SourceRecord> find_source(const std::string& id_or_name) = 0;

  // Stores the record unless someone else has changed it, and advances its generation (0 for a new sandbox). `head` is
  // needed if the record's head has changed. `source` is committed with it, and refers to the same snapshot.
  virtual void put(SandboxRecord& record, Sync sync, const StoredSnapshot* head = nullptr,
                   const SourceRecord* source = nullptr) = 0;
  // All or none. Each replaces any of the same id or name, and refers to the snapshot.
  virtual void put(std::vector<SourceRecord> sources, const StoredSnapshot& snapshot) = 0;
  // `ending` is what to tell whoever asks for it later, if no user removed it.
  virtual void remove_sandbox(const std::string& id, const std::string& ending = "") = 0;
  virtual void remove_sources(const std::vector<std::string>& ids) = 0;

  virtual StoredSnapshot open(const std::string& snapshot, LayerStore& store) = 0;
  virtual void collect_layers(LayerStore& store) = 0;  // from one thread, often
};

// A fleet's, as one member sees it. Only the owner of a sandbox can change its record.
class SharedCatalog : public Catalog {
 public:
  virtual std::shared_ptr<Bucket> bucket() const = 0;
  virtual void upload_from(LayerStore& store) = 0;

  // False while this member's lease is in doubt. Its guests are frozen then, or soon will be.
  virtual bool is_sure() const = 0;
  virtual bool has_room_elsewhere() const = 0;
  virtual std::vector<SandboxInfo> all_sandboxes() = 0;

  // Both leave a sandbox without a machine to whichever member takes it.
  virtual void put_unowned(const SandboxRecord& record, const StoredSnapshot& head) = 0;
  // Calls `let_go` even if it throws, since it may have worked. If it has not, the sandbox is taken up again.
  virtual void give_up(const SandboxRecord& record, const std::function<void()>& let_go) = 0;

  void require_lease() const {
    if (!is_sure())
      throw Error(Fault::unavailable, "this member cannot renew its lease in etcd, so its sandboxes stand still");
  }
};

}  // namespace tercet::sandbox
