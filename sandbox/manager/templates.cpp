#include "manager/templates.h"

#include <spdlog/spdlog.h>

#include <thread>

#include "common/scratch_folder.h"
#include "manager/guest_disk.h"
#include "protocol/guest_call.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kIdBytes = 12;
// What the guest is still tidying away when it is saved, every sandbox would have to finish.
constexpr std::chrono::milliseconds kSettling{300};
constexpr const char* kTemplateAddress = "198.18.0.3";

bool is_id(const std::string& name) {
  return name.size() == 1 + 2 * kIdBytes && name.find_first_not_of("0123456789abcdef", 1) == std::string::npos;
}

// The SDK runs every command in a login shell. Reading that from the disk once, here, spares each sandbox doing so.
void warm_up(GuestLink& link, const Image& image) {
  try {
    run_in_guest(link, {.caller = {image.user}, .command = {"/bin/bash", {"-l", "-c", ":"}}},
                 Clock::now() + std::chrono::seconds(10));
  } catch (const Error& error) {
    spdlog::debug("no shell to warm up: {}", error.what());
  }
}

}  // namespace

std::string new_id(char prefix) { return prefix + to_hex(random_bytes(kIdBytes)); }

// The sole right to build one name.
class Templates::Turn {
 public:
  Turn(Templates& templates, std::string name) : templates_(templates), name_(std::move(name)) {
    std::unique_lock lock(templates_.mutex_);
    templates_.turn_ended_.wait(lock, [&] { return templates_.building_.insert(name_).second; });
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    const std::scoped_lock lock(templates_.mutex_);
    templates_.building_.erase(name_);
    templates_.turn_ended_.notify_all();
  }

 private:
  Templates& templates_;
  std::string name_;
};

Templates::Templates(Services& services) : services_(services), images_(services.options.cache) {}

Image Templates::fetch(const std::string& reference, const Progress& progress) const {
  if (is_local_image(reference) && !services_.options.local_images)
    throw Error(Fault::invalid, '"' + reference + "\" names a file on the server, which needs its --local-images flag");
  return images_.fetch(reference, progress);
}

bool Templates::is_current(const SourceRecord& source) const {
  if (!source.is_template()) return true;
  if (source.automatic && source.info.shape != services_.options.shape) return false;
  return source.requirements == services_.hypervisor->kind().requirements();
}

SourceRecord Templates::resolve(const std::string& name) {
  // A file on the host may have changed since it was built, so it is looked at each time.
  const auto is_usable = [&](const std::optional<SourceRecord>& source) {
    return source && is_current(*source) && !(source->automatic && is_local_image(source->info.image));
  };
  std::optional<SourceRecord> known = services_.catalog.find_source(name);
  if (known && is_usable(known)) return *known;

  if (!known && is_id(name)) throw Error(Fault::not_found, "snapshot or template " + name + " was not found");

  const Turn turn(*this, name);
  known = services_.catalog.find_source(name);
  if (known && is_usable(known)) return *known;
  SourceRecord source = known.value_or(SourceRecord{.info = {.name = name, .image = name}, .automatic = true});
  const Image image = fetch(source.info.image, services_.options.progress);
  if (known && is_current(source) && source.image_digest == image.digest) return source;
  if (source.automatic) source.info.shape = services_.options.shape;
  return boot_and_store(std::move(source), image, services_.options.progress);
}

SourceRecord Templates::build(const std::string& name, const std::string& image, std::optional<Shape> shape,
                              const Progress& progress) {
  if (shape) check_shape(*shape);
  const Turn turn(*this, name);
  const std::optional<SourceRecord> known = services_.catalog.find_source(name);
  if (known && !known->is_template()) throw Error(Fault::conflict, '"' + name + "\" is the name of a snapshot");
  return boot_and_store({.info = {.id = known ? known->info.id : "",
                                  .name = name,
                                  .image = image,
                                  .shape = shape.value_or(services_.options.shape)}},
                        fetch(image, progress), progress);
}

SourceRecord Templates::repair(const SourceRecord& damaged) {
  const Turn turn(*this, damaged.info.name);
  if (const auto now = services_.catalog.find_source(damaged.info.id); now && now->snapshot != damaged.snapshot)
    return *now;
  return boot_and_store(damaged, fetch(damaged.info.image, services_.options.progress), services_.options.progress);
}

std::shared_ptr<Layer> Templates::image_layer(const Image& image, const Progress& progress) {
  for (const SourceRecord& source : services_.catalog.sources()) {
    if (source.image_digest != image.digest) continue;
    try {
      std::shared_ptr<Layer> layer = services_.store.open(source.image_layer);
      layer->verify(0, layer->size());
      return layer;
    } catch (const Error& error) {
      progress(std::string(error.what()) + "; building it again");
    }
  }
  const ScratchFolder scratch(services_.store.scratch());
  make_folder(scratch.path / "work");
  images_.build_disk(image, scratch.path / "disk", scratch.path / "work", progress);
  return services_.store.import(scratch.path / "disk");
}

SourceRecord Templates::boot_and_store(SourceRecord source, const Image& image, const Progress& progress) {
  const std::shared_ptr<Layer> layer = image_layer(image, progress);
  const Snapshot disk = services_.booter.with_modules(new_guest_disk(source.info.shape, layer, services_.store));
  progress("booting " + source.info.name);
  GuestLink link;
  const std::unique_ptr<Machine> machine =
      services_.booter.boot(*services_.hypervisor, disk, link, {"template", kTemplateAddress});
  warm_up(link, image);
  link.sync_disk(Clock::now() + std::chrono::seconds(60));  // or every sandbox would write the same blocks again
  std::this_thread::sleep_for(kSettling);
  const StoredSnapshot stored = store_snapshot(machine->capture(Machine::After::hold).snapshot, services_.store);

  if (source.info.id.empty()) source.info.id = new_id('t');
  source.info.created_at = std::chrono::system_clock::now();
  source.defaults = {image.environment, image.user, image.folder};
  source.snapshot = stored.id;
  source.requirements = stored.contents.kind.requirements();
  source.image_digest = image.digest;
  source.image_layer = layer->name();
  services_.catalog.put(source, stored);
  progress("template " + source.info.name + " is ready");
  return source;
}

}  // namespace tercet::sandbox
