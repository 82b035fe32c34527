#include "manager/templates.h"

#include "common/scratch_folder.h"
#include "common/sha256.h"
#include "manager/guest_disk.h"
#include "manager/workbench.h"

namespace tercet::sandbox {
namespace {

constexpr std::size_t kIdBytes = 12;

}  // namespace

std::string new_id(char prefix) { return prefix + to_hex(random_bytes(kIdBytes)); }
std::string derived_id(char prefix, const std::string& seed) {
  return prefix + to_hex(sha256(seed).substr(0, kIdBytes));
}

bool is_id(const std::string& name) {
  return name.size() == 1 + 2 * kIdBytes && name.find_first_not_of("0123456789abcdef", 1) == std::string::npos;
}

Templates::Turn::Turn(Templates& templates, std::string name, const std::function<void()>& check)
    : templates_(templates), name_(std::move(name)) {
  std::unique_lock lock(templates_.mutex_);
  const auto take = [&] { return templates_.building_.insert(name_).second; };
  while (!templates_.turn_ended_.wait_for(lock, std::chrono::milliseconds(100), take)) check();
}

Templates::Turn::~Turn() {
  const std::scoped_lock lock(templates_.mutex_);
  templates_.building_.erase(name_);
  templates_.turn_ended_.notify_all();
}

Templates::Templates(Services& services) : services_(services), images_(services.options.cache) {}

Image Templates::fetch(const std::string& reference, const Progress& progress, const RegistryLogin& login) const {
  if (is_local_image(reference) && !services_.options.local_images)
    throw Error(Fault::invalid, '"' + reference + "\" names a file on the server, which needs its --local-images flag");
  return images_.fetch(reference, progress, login);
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
  if (known && !known->info.build.id.empty()) return boot_again(*known);
  // Only its machine is out of date. Its image may since have changed, or be out of reach.
  if (known &&
      (!known->automatic || (known->info.shape == services_.options.shape && !is_local_image(known->info.image))))
    return boot_again(*known);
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
  const std::string id = known ? known->info.id : "";
  return boot_and_store(
      {.info = {.id = id, .name = name, .image = image, .shape = shape.value_or(services_.options.shape)}},
      fetch(image, progress), progress);
}

SourceRecord Templates::repair(const SourceRecord& damaged) {
  const Turn turn(*this, damaged.info.name);
  if (const auto now = services_.catalog.find_source(damaged.info.id); now && now->snapshot != damaged.snapshot)
    return *now;
  if (!damaged.info.build.id.empty()) return boot_again(damaged);
  return boot_and_store(damaged, fetch(damaged.info.image, services_.options.progress), services_.options.progress);
}

std::shared_ptr<Layer> Templates::image_layer(const Image& image, const Progress& progress) {
  for (const SourceRecord& source : services_.catalog.sources_with(SourceField::image_digest, image.digest)) {
    try {
      return services_.store.open_whole(source.image_layer);
    } catch (const Error& error) {
      progress(std::string(error.what()) + "; building it again");
    }
  }
  const ScratchFolder scratch(services_.store.scratch());
  make_folder(scratch.path / "work");
  images_.build_disk(image, scratch.path / "disk", scratch.path / "work", progress);
  return services_.store.import(scratch.path / "disk");
}

Snapshot Templates::unpack(const Image& image, SourceRecord& source, const Progress& progress) {
  const std::shared_ptr<Layer> layer = image_layer(image, progress);
  source.image_digest = image.digest;
  source.image_layer = layer->name();
  return new_guest_disk(source.info.shape, layer, services_.store);
}

SourceRecord Templates::boot_and_store(SourceRecord source, const Image& image, const Progress& progress) {
  const Snapshot disk = unpack(image, source, progress);
  progress("booting " + source.info.name);
  source.defaults = {image.environment, image.user, image.folder};
  const StoredSnapshot stored = Workbench(services_, disk).finish(source);

  if (source.info.id.empty()) {  // it becomes the default of the builds of that name, even of one that is under way
    source.info.id = derived_id('t', source.info.name);
    for (const SourceRecord& tag : services_.catalog.sources_with(SourceField::build_name, source.info.name))
      source.info.id = tag.info.template_id();
  }
  source.info.created_at = std::chrono::system_clock::now();
  services_.catalog.put({source}, stored);
  progress("template " + source.info.name + " is ready");
  return source;
}

// Its steps need not run again: they are on its disk, which was synced before it was saved.
SourceRecord Templates::boot_again(SourceRecord built) {
  services_.options.progress("booting " + built.info.name);
  const std::string before = built.snapshot;
  const Snapshot disk = services_.catalog.open(before, services_.store).contents.without_memory();
  const StoredSnapshot stored = Workbench(services_, disk).finish(built);
  const std::scoped_lock naming(services_.naming);
  std::vector<SourceRecord> entries = services_.catalog.sources();  // its tags, as they are by now
  std::erase_if(entries, [&](const SourceRecord& entry) { return entry.snapshot != before || !entry.is_template(); });
  for (SourceRecord& entry : entries) entry.requirements = built.requirements;
  services_.catalog.put(entries, stored);
  return built;
}

}  // namespace tercet::sandbox
