#include "manager/manager.h"

#include <spdlog/spdlog.h>

#include <map>
#include <set>
#include <thread>

#include "manager/builder.h"
#include "manager/caretaker.h"
#include "manager/drives.h"
#include "manager/sandbox.h"
#include "manager/templates.h"
#include "os/parallel.h"

namespace tercet::sandbox {

class Manager::Parts {
 public:
  explicit Parts(ManagerOptions options)
      : services(std::move(options)), templates(services), builder(services, templates) {}

  void take_up_sandboxes() {
    std::set<std::string> adopted;
    for (SandboxRecord& record : services.catalog.sandboxes(&damaged_)) {
      const std::string id = record.info.id;
      if (services.options.ephemeral) {
        services.catalog.remove_sandbox(id);
        continue;
      }
      last_address_ = record.address;
      const auto& sandbox = sandboxes_[id] = std::make_shared<Sandbox>(services, std::move(record));
      adopted.insert(sandbox->adopt());
    }
    services.hypervisor->sweep([&](const std::string& id) { return adopted.contains(id); });
    services.network->sweep();
    services.spares =
        std::make_unique<SparePool>(*services.hypervisor, services.options.spare_machines, services.options.shape);
    caretaker_ = std::make_unique<Caretaker>(services, [this] { return roll(); });
  }

  // False if a sandbox could not be saved, and so still runs.
  bool wind_down() {
    builder.stop();
    caretaker_.reset();
    const auto all = roll();
    std::atomic<bool> complete = true;
    for_each_in_parallel(all.size(), [&](std::size_t i) {
      if (!put_away(*all[i])) complete = false;
    });
    services.spares.reset();
    return complete || services.options.ephemeral;
  }

  std::shared_ptr<Sandbox> find(const std::string& id) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = sandboxes_.find(id); found != sandboxes_.end()) {
      found->second->refuse_if_gone();
      return found->second;
    }
    if (damaged_.contains(id)) throw Error(Fault::corrupt, "the record of sandbox " + id + " fails its checksum");
    if (services.options.fleet != nullptr) throw Moved(id);
    const auto gone = std::ranges::find(recently_gone_, id, &Gone::first);
    throw Error(Fault::not_found, gone != recently_gone_.end() ? gone->second : "sandbox " + id + " was not found");
  }

  void remove(const std::string& id) {
    std::unique_lock lock(mutex_);
    if (damaged_.contains(id)) {
      services.catalog.remove_sandbox(id);
      damaged_.erase(id);
      return;
    }
    lock.unlock();
    find(id)->remove();
  }

  std::vector<std::shared_ptr<Sandbox>> roll() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(sandboxes_, [&](const auto& entry) {
      if (!entry.second->removed()) return false;
      recently_gone_.emplace_front(entry.first, entry.second->not_found().what());
      return true;
    });
    recently_gone_.resize(std::min(recently_gone_.size(), kRememberedEndings));
    std::vector<std::shared_ptr<Sandbox>> all;
    all.reserve(sandboxes_.size());
    for (const auto& [id, sandbox] : sandboxes_) all.push_back(sandbox);
    return all;
  }

  // Also one that is just starting, which a fleet may know of already. Null if there is none.
  std::shared_ptr<Sandbox> held(const std::string& id) {
    const std::scoped_lock lock(mutex_);
    for (const auto* sandboxes : {&sandboxes_, &starting_})
      if (const auto found = sandboxes->find(id); found != sandboxes->end() && !found->second->removed())
        return found->second;
    return nullptr;
  }

  void take_up(SandboxRecord record) {
    const std::string id = record.info.id;
    const auto sandbox = std::make_shared<Sandbox>(services, std::move(record));
    sandbox->inherit();
    const std::scoped_lock lock(mutex_);
    sandboxes_[id] = sandbox;
  }

  // Gives `info` an identity of its own, and runs it.
  SandboxInfo start(SandboxInfo info, const StoredSnapshot& origin, bool never_saved, const StillWanted& wanted) {
    info.id = new_id('i');
    info.access_token = to_hex(random_bytes(32));
    info.traffic_token = to_hex(random_bytes(32));
    info.crashes = 0;
    SandboxRecord record{.info = info, .head = origin.id, .never_saved = never_saved, .address = next_address()};
    // Other new sandboxes than forks have been sent here for the room.
    SharedCatalog* fleet = services.options.fleet;
    if (fleet == nullptr || never_saved || !fleet->has_room_elsewhere())
      return start_here(std::move(record), origin, wanted);
    try {
      if (services.admission.has_room({info.shape})) return start_here(record, origin, wanted);
    } catch (const Error& error) {
      if (error.fault() != Fault::busy) throw;
    }
    record.info.started_at = std::chrono::system_clock::now();
    record.info.ends_at = record.info.started_at + info.timeout;
    record.info.member.clear();
    fleet->put_unowned(record, origin);
    return record.info;
  }

  SandboxInfo start_here(SandboxRecord record, const StoredSnapshot& origin, const StillWanted& wanted) {
    const std::string id = record.info.id;
    const auto sandbox = std::make_shared<Sandbox>(services, std::move(record));
    std::unique_lock lock(mutex_);
    starting_[id] = sandbox;
    lock.unlock();
    try {
      sandbox->start(origin, wanted);
    } catch (...) {
      lock.lock();
      starting_.erase(id);
      throw;
    }
    lock.lock();
    sandboxes_.insert(starting_.extract(id));
    return sandbox->info();
  }

  Services services;
  Templates templates;
  Builder builder;

 private:
  using Gone = std::pair<std::string, std::string>;  // an id, and what to say of it
  static constexpr std::size_t kRememberedEndings = 4096;
  static constexpr int kTriesToPutAway = 3;

  // A member that gave up while S3 is away would lose its lease, and its guests all that they have not saved.
  bool put_away(Sandbox& sandbox) const {
    const SharedCatalog* fleet = services.options.fleet;
    bool has_warned = false;
    for (int tries_left = kTriesToPutAway;; std::this_thread::sleep_for(std::chrono::seconds(1))) {
      try {
        services.options.ephemeral ? sandbox.remove() : sandbox.suspend();
        return true;
      } catch (const std::exception& error) {
        if (fleet == nullptr || !fleet->is_sure() || (!fleet->bucket()->is_failing() && --tries_left == 0)) {
          spdlog::error("cannot put sandbox {} away: {}", sandbox.info().id, error.what());
          return false;
        }
        if (!std::exchange(has_warned, true))
          spdlog::warn("the stop waits until sandbox {} is saved, or for a second signal: {}", sandbox.info().id,
                       error.what());
      }
    }
  }

  // An address is only seen inside its own guest's network, so it does no harm when they wrap around.
  std::uint16_t next_address() {
    const std::scoped_lock lock(mutex_);
    do ++last_address_;
    while (last_address_ < 256 || last_address_ % 256 == 0 || last_address_ % 256 == 255);
    return last_address_;
  }

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Sandbox>> sandboxes_;
  std::map<std::string, std::shared_ptr<Sandbox>> starting_;
  std::set<std::string> damaged_;
  std::deque<Gone> recently_gone_;
  std::uint16_t last_address_ = 0;
  std::unique_ptr<Caretaker> caretaker_;
};

Manager::Manager(ManagerOptions options) : parts_(std::make_unique<Parts>(std::move(options))) {
  try {
    parts_->take_up_sandboxes();
  } catch (const std::exception&) {
    leave_running(std::move(parts_));
    throw;
  }
}

bool Manager::stop() {
  if (!parts_) return true;
  const bool complete = parts_->wind_down();
  complete ? parts_.reset() : leave_running(std::move(parts_));
  return complete;
}

Manager::~Manager() { stop(); }

const std::string& Manager::origin_name(const SandboxOptions& options) const {
  const std::string& key = parts_->services.options.image_metadata_key;
  const auto named_image = options.metadata.find(key);
  return !key.empty() && named_image != options.metadata.end() ? named_image->second : options.template_name;
}

SandboxInfo Manager::create(const SandboxOptions& options, std::chrono::seconds timeout, const DriveOrders& drives,
                            const StillWanted& wanted) {
  Drives added(parts_->services, parts_->templates, drives);
  SandboxInfo sandbox = start_from_source(options, timeout, added, wanted);
  try {
    if (!added.empty()) added.mount(guest(sandbox.id));
  } catch (const std::exception&) {
    remove(sandbox.id);
    throw;
  }
  return sandbox;
}

SandboxInfo Manager::start_from_source(const SandboxOptions& options, std::chrono::seconds timeout, Drives& drives,
                                       const StillWanted& wanted) {
  Services& services = parts_->services;
  const std::string name = parts_->builder.entry_name(origin_name(options));
  SourceRecord source = parts_->templates.resolve(name);
  for (bool repaired = false;;) {
    try {
      return parts_->start({.template_id = source.info.template_id(),
                            .options = options,
                            .shape = source.info.shape,
                            .defaults = source.defaults,
                            .timeout = timeout,
                            .ancestors = descend_from(source.info.template_id(), source.info.ancestors)},
                           drives.added_to(services.catalog.open(source.snapshot, services.store)), true, wanted);
    } catch (const Error& error) {
      if (error.fault() != Fault::not_found && error.fault() != Fault::corrupt) throw;
      SourceRecord latest = parts_->templates.resolve(name);  // the name may just have moved
      if (latest.snapshot == source.snapshot) {
        if (!source.is_template() || std::exchange(repaired, true)) throw;
        spdlog::error("building template {} again: {}", source.info.name, error.what());
        latest = parts_->templates.repair(source);
      }
      source = std::move(latest);
    }
  }
}

SandboxInfo Manager::get(const std::string& id) const { return parts_->find(id)->info(); }

std::vector<SandboxInfo> Manager::list() const {
  return options().fleet != nullptr ? options().fleet->all_sandboxes() : list_own();
}

std::vector<SandboxInfo> Manager::list_own() const {
  std::vector<SandboxInfo> all;
  for (const auto& sandbox : parts_->roll()) all.push_back(sandbox->info());
  return all;
}

void Manager::remove(const std::string& id) { parts_->remove(id); }
void Manager::set_timeout(const std::string& id, std::chrono::seconds timeout) {
  parts_->find(id)->set_timeout(timeout);
}
void Manager::set_outbound(const std::string& id, const OutboundRules& rules) { parts_->find(id)->set_outbound(rules); }
bool Manager::pause(const std::string& id, bool keep_memory) { return parts_->find(id)->pause(keep_memory); }
bool Manager::resume(const std::string& id, std::chrono::seconds timeout, const StillWanted& wanted) {
  return parts_->find(id)->resume(timeout, wanted);
}

ForkReport Manager::fork(const std::string& id, int count, std::chrono::seconds timeout, const StillWanted& wanted) {
  const std::shared_ptr<Sandbox> original = parts_->find(id);
  const SparePool::Restoring restoring(*parts_->services.spares);
  const Sandbox::Checkpoint checkpoint = original->checkpoint(nullptr);
  SandboxInfo model = original->info();
  model.timeout = timeout;
  model.ancestors = descend_from(id, model.ancestors);

  ForkReport report{.forks = std::vector<std::variant<SandboxInfo, Error>>(count), .stall = checkpoint.stall};
  std::atomic<int> refused = 0;
  for_each_in_parallel(count, [&](std::size_t i) {
    try {
      // Or each would wait in vain, one after the other.
      if (refused > 0) throw Error(Fault::busy, "the server has no memory for another fork");
      report.forks[i] = parts_->start(model, checkpoint.snapshot, false, wanted);
    } catch (const Error& error) {
      if (error.fault() == Fault::busy) ++refused;
      report.forks[i] = error;
    } catch (const std::exception& error) {
      report.forks[i] = Error(Fault::internal, error.what());
    }
  });
  if (count > 0 && refused == count) throw Error(std::get<Error>(report.forks.front()));
  return report;
}

SnapshotReport Manager::snapshot(const std::string& id, const std::string& name) {
  const std::shared_ptr<Sandbox> sandbox = parts_->find(id);
  Catalog& catalog = parts_->services.catalog;
  if (const auto known = catalog.find_source(name); name == "base" || (known && known->is_template()))
    throw Error(Fault::conflict, '"' + name + "\" is the name of a template");

  const SandboxInfo info = sandbox->info();
  SourceRecord source{.info = {.id = new_id('s'),
                               .name = name,
                               .sandbox_id = id,
                               .shape = info.shape,
                               .created_at = std::chrono::system_clock::now(),
                               .ancestors = descend_from(id, info.ancestors)},
                      .defaults = info.defaults};
  if (const auto origin = catalog.find_source(info.template_id)) source.info.image = origin->info.image;
  for (const auto& [key, value] : info.options.environment) source.defaults.environment[key] = value;
  const Sandbox::Checkpoint checkpoint = sandbox->checkpoint(&source);
  return {source.info, checkpoint.stall, checkpoint.snapshot.written_bytes};
}

std::vector<SnapshotInfo> Manager::snapshots() const {
  std::vector<SnapshotInfo> all;
  for (SourceRecord& source : parts_->services.catalog.sources()) all.push_back(std::move(source.info));
  return all;
}

std::optional<SnapshotInfo> Manager::find_snapshot(const std::string& id_or_name) const {
  const std::optional<SourceRecord> source = parts_->services.catalog.find_source(id_or_name);
  return source && !source->is_cached_step() ? std::optional(source->info) : std::nullopt;
}

void Manager::remove_snapshot(const std::string& id_or_name) {
  const auto source = parts_->services.catalog.find_source(id_or_name);
  if (!source) throw Error(Fault::not_found, "snapshot or template " + id_or_name + " was not found");
  parts_->services.catalog.remove_sources({source->info.id});
}

SnapshotInfo Manager::build_template(const std::string& name, const std::string& image, std::optional<Shape> shape,
                                     const Progress& progress) {
  return parts_->templates.build(name, image, shape, progress ? progress : options().progress).info;
}

Builder& Manager::builder() { return parts_->builder; }

GuestLease Manager::guest(const std::string& id, const StillWanted& wanted) { return parts_->find(id)->lease(wanted); }
std::vector<UsageSample> Manager::usage(const std::string& id) { return parts_->find(id)->usage(); }
std::string Manager::console(const std::string& id) const { return parts_->find(id)->console(); }
std::shared_ptr<const OutputLog> Manager::output(const std::string& id) const { return parts_->find(id)->output(); }

bool Manager::holds(const std::string& id) const { return parts_->held(id) != nullptr; }
bool Manager::lacks_room_for(const std::string& id) const { return parts_->find(id)->lacks_room(); }
void Manager::take_up(SandboxRecord record) { parts_->take_up(std::move(record)); }
bool Manager::hand_over(const std::string& id, Departure when) { return parts_->find(id)->hand_over(when); }
void Manager::abandon(const std::string& id) {
  if (const std::shared_ptr<Sandbox> sandbox = parts_->held(id)) sandbox->abandon();
}

bool Manager::has_room(const Shape& shape) const { return parts_->services.admission.has_room({shape}); }

ManagerStatus Manager::status() const {
  const Services& services = parts_->services;
  const LayerStore::Totals stored = services.store.totals();
  const Admission::Status room = services.admission.status();
  ManagerStatus status{.accelerator = services.hypervisor->kind().accelerator,
                       .accelerator_reason = services.hypervisor->accelerator_reason(),
                       .network = services.network->mode(),
                       .requirements = services.hypervisor->kind().requirements(),
                       .builds = parts_->builder.under_way(),
                       .spare_machines = services.spares->ready(),
                       .layers = stored.layers,
                       .layer_bytes = stored.bytes,
                       .cache_hits = stored.hits,
                       .cache_misses = stored.misses,
                       .cache_evictions = stored.evictions,
                       .cache_evicted_bytes = stored.evicted_bytes,
                       .crashes = services.crashes,
                       .memory_bytes = room.budget,
                       .used_memory_bytes = room.used,
                       .free_memory_bytes = room.free,
                       .waiting = room.waiting};
  for (const auto& sandbox : parts_->roll()) ++(sandbox->paused() ? status.paused : status.running);
  return status;
}

const ManagerOptions& Manager::options() const { return parts_->services.options; }

}  // namespace tercet::sandbox
