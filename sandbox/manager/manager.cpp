#include "manager/manager.h"

#include <spdlog/spdlog.h>

#include <map>
#include <set>

#include "manager/caretaker.h"
#include "manager/sandbox.h"
#include "manager/templates.h"
#include "os/parallel.h"

namespace tercet::sandbox {

class Manager::Parts {
 public:
  explicit Parts(ManagerOptions options) : services(std::move(options)), templates(services) {
    std::set<std::string> adopted;
    for (SandboxRecord& record : services.catalog.sandboxes()) {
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
    caretaker_.reset();
    const auto all = roll();
    std::atomic<bool> complete = true;
    for_each_in_parallel(all.size(), [&](std::size_t i) {
      try {
        services.options.ephemeral ? all[i]->remove() : all[i]->suspend();
      } catch (const std::exception& error) {
        spdlog::error("cannot put sandbox {} away: {}", all[i]->info().id, error.what());
        complete = false;
      }
    });
    services.spares.reset();
    return complete || services.options.ephemeral;
  }

  std::shared_ptr<Sandbox> find(const std::string& id) {
    const std::scoped_lock lock(mutex_);
    const auto found = sandboxes_.find(id);
    if (found == sandboxes_.end() || found->second->removed())
      throw Error(Fault::not_found, "sandbox " + id + " was not found");
    return found->second;
  }

  std::vector<std::shared_ptr<Sandbox>> roll() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(sandboxes_, [](const auto& entry) { return entry.second->removed(); });
    std::vector<std::shared_ptr<Sandbox>> all;
    all.reserve(sandboxes_.size());
    for (const auto& [id, sandbox] : sandboxes_) all.push_back(sandbox);
    return all;
  }

  // Gives `info` an identity of its own, and runs it.
  SandboxInfo start(SandboxInfo info, const StoredSnapshot& origin, bool is_template) {
    info.id = new_id('i');
    info.access_token = to_hex(random_bytes(32));
    info.traffic_token = to_hex(random_bytes(32));
    info.crashes = 0;
    const auto sandbox = std::make_shared<Sandbox>(
        services,
        SandboxRecord{.info = info, .head = origin.id, .head_is_template = is_template, .address = next_address()});
    sandbox->start(origin);
    const std::scoped_lock lock(mutex_);
    sandboxes_[info.id] = sandbox;
    return sandbox->info();
  }

  Services services;
  Templates templates;

 private:
  // An address is only seen inside its own guest's network, so it does no harm when they wrap around.
  std::uint16_t next_address() {
    const std::scoped_lock lock(mutex_);
    do ++last_address_;
    while (last_address_ < 256 || last_address_ % 256 == 0 || last_address_ % 256 == 255);
    return last_address_;
  }

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Sandbox>> sandboxes_;
  std::uint16_t last_address_ = 0;
  std::unique_ptr<Caretaker> caretaker_;
};

Manager::Manager(ManagerOptions options) : parts_(std::make_unique<Parts>(std::move(options))) {}

Manager::~Manager() {
  if (parts_->wind_down()) return;
  spdlog::error("sandboxes that could not be saved run on, and the next server on this state folder adopts them");
  [[maybe_unused]] static const Parts* const volatile left_running = parts_.release();
}

SandboxInfo Manager::create(const SandboxOptions& options, std::chrono::seconds timeout) {
  Services& services = parts_->services;
  const auto named_image = options.metadata.find(services.options.image_metadata_key);
  const bool by_metadata = !services.options.image_metadata_key.empty() && named_image != options.metadata.end();
  const SourceRecord source = parts_->templates.resolve(by_metadata ? named_image->second : options.template_name);
  return parts_->start({.template_id = source.info.id,
                        .options = options,
                        .shape = source.info.shape,
                        .defaults = source.defaults,
                        .timeout = timeout},
                       services.catalog.open(source.snapshot, services.store), source.is_template());
}

SandboxInfo Manager::get(const std::string& id) const { return parts_->find(id)->info(); }

std::vector<SandboxInfo> Manager::list() const {
  std::vector<SandboxInfo> all;
  for (const auto& sandbox : parts_->roll()) all.push_back(sandbox->info());
  return all;
}

void Manager::remove(const std::string& id) { parts_->find(id)->remove(); }
void Manager::set_timeout(const std::string& id, std::chrono::seconds timeout) {
  parts_->find(id)->set_timeout(timeout);
}
void Manager::set_outbound(const std::string& id, bool allowed) { parts_->find(id)->set_outbound(allowed); }
bool Manager::pause(const std::string& id, bool keep_memory) { return parts_->find(id)->pause(keep_memory); }
bool Manager::resume(const std::string& id, std::chrono::seconds timeout) { return parts_->find(id)->resume(timeout); }

ForkReport Manager::fork(const std::string& id, int count, std::chrono::seconds timeout) {
  const std::shared_ptr<Sandbox> original = parts_->find(id);
  const SparePool::Restoring restoring(*parts_->services.spares);
  const Sandbox::Checkpoint checkpoint = original->checkpoint(nullptr);
  SandboxInfo model = original->info();
  model.timeout = timeout;

  ForkReport report{.forks = std::vector<std::variant<SandboxInfo, Error>>(count), .stall = checkpoint.stall};
  for_each_in_parallel(count, [&](std::size_t i) {
    try {
      report.forks[i] = parts_->start(model, checkpoint.snapshot, false);
    } catch (const Error& error) {
      report.forks[i] = error;
    } catch (const std::exception& error) {
      report.forks[i] = Error(Fault::internal, error.what());
    }
  });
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
                               .created_at = std::chrono::system_clock::now()},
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

void Manager::remove_snapshot(const std::string& id_or_name) {
  const auto source = parts_->services.catalog.find_source(id_or_name);
  if (!source) throw Error(Fault::not_found, "snapshot or template " + id_or_name + " was not found");
  parts_->services.catalog.remove_source(source->info.id);
}

SnapshotInfo Manager::build_template(const std::string& name, const std::string& image, std::optional<Shape> shape,
                                     const Progress& progress) {
  return parts_->templates.build(name, image, shape, progress ? progress : options().progress).info;
}

GuestLease Manager::guest(const std::string& id) { return parts_->find(id)->lease(); }
std::vector<UsageSample> Manager::usage(const std::string& id) { return parts_->find(id)->usage(); }
std::string Manager::console(const std::string& id) const { return parts_->find(id)->console(); }

ManagerStatus Manager::status() const {
  const Services& services = parts_->services;
  const LayerStore::Totals stored = services.store.totals();
  ManagerStatus status{.accelerator = services.hypervisor->kind().accelerator,
                       .accelerator_reason = services.hypervisor->accelerator_reason(),
                       .network = services.network->mode(),
                       .spare_machines = services.spares->ready(),
                       .layers = stored.layers,
                       .layer_bytes = stored.bytes,
                       .crashes = services.crashes};
  for (const SandboxInfo& sandbox : list()) ++(sandbox.paused ? status.paused : status.running);
  return status;
}

const ManagerOptions& Manager::options() const { return parts_->services.options; }

}  // namespace tercet::sandbox
