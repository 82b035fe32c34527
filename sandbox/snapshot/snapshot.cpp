#include "snapshot/snapshot.h"

#include <map>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/sha256.h"
#include "snapshot/compaction.h"

namespace tercet::sandbox {
namespace {

using nlohmann::json;

constexpr int kManifestVersion = 1;
// A restore maps each extent of memory, so their number is what keeps it quick. A tighter limit has the guest's own
// fragmentation rewritten at every snapshot.
constexpr ChainLimits kChainLimits{.layers = 32, .extents = 8192, .waste = 64 * kMiB};

void compact(ExtentMap& map, const LayerStore& store) {
  const std::vector<Range> ranges = plan_compaction(map, kChainLimits);
  if (!ranges.empty()) rewrite(map, ranges, store.draft());
}

// A VMM may map it already, or be about to while its guest stands still.
void hold_memory(const Snapshot& snapshot) {
  for (const std::shared_ptr<Layer>& layer : snapshot.memory.layers()) layer->hold();
}

// Four numbers for each extent: start, length, index of the layer, offset.
std::vector<std::uint64_t> encode_extents(const ExtentMap& map, const std::set<std::string>& layers) {
  std::map<const Layer*, std::uint64_t> indices;
  for (const auto& layer : map.layers())
    indices[layer.get()] = std::distance(layers.begin(), layers.find(layer->name()));
  std::vector<std::uint64_t> numbers;
  for (const Extent& extent : map.extents())
    numbers.insert(numbers.end(), {extent.start, extent.length, indices[extent.layer.get()], extent.offset});
  return numbers;
}

ExtentMap decode_extents(const std::vector<std::uint64_t>& numbers, const std::vector<std::shared_ptr<Layer>>& layers) {
  ExtentMap map;
  for (std::size_t i = 0; i < numbers.size(); i += 4)
    map.assign({{numbers.at(i), numbers.at(i + 1)}, layers.at(numbers.at(i + 2)), numbers.at(i + 3)});
  return map;
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MachineKind, hypervisor, version, accelerator, cpu, network)

std::string MachineKind::requirements() const {
  return hypervisor + " on " + accelerator + " with the CPU \"" + cpu + "\" and the network mode \"" + network + '"';
}

std::string MachineKind::differences_from(const MachineKind& host) const {
  std::string text;
  const auto compare = [&](const char* what, const std::string& saved, const std::string& here) {
    if (saved != here) text += std::string(text.empty() ? "" : "; ") + "its " + what + " is " + saved + ", not " + here;
  };
  compare("hypervisor", hypervisor, host.hypervisor);
  compare("accelerator", accelerator, host.accelerator);
  if (accelerator == host.accelerator) compare("CPU", cpu, host.cpu);
  compare("network mode", network, host.network);
  return text;
}

StoredSnapshot store_snapshot(Snapshot snapshot, LayerStore& store) {
  compact(snapshot.memory, store);
  compact(snapshot.disk, store);
  hold_memory(snapshot);

  StoredSnapshot stored;
  for (const ExtentMap* map : {&snapshot.memory, &snapshot.devices, &snapshot.disk}) {
    for (const std::shared_ptr<Layer>& layer : map->layers()) {
      if (!layer->sealed()) stored.written_bytes += layer->size();
      store.seal(layer);
      stored.layers.insert(layer->name());
    }
  }
  store.sync();

  const Shape& shape = snapshot.shape;
  stored.manifest = json{{"version", kManifestVersion},
                         {"machine", snapshot.kind},
                         {"cpus", shape.cpus},
                         {"memory_mib", shape.memory_mib},
                         {"disk_mib", shape.disk_mib},
                         {"disk_bytes", snapshot.disk_bytes},
                         {"layers", stored.layers},
                         {"memory", encode_extents(snapshot.memory, stored.layers)},
                         {"devices", encode_extents(snapshot.devices, stored.layers)},
                         {"disk", encode_extents(snapshot.disk, stored.layers)}}
                        .dump();
  stored.id = sha256_hex(stored.manifest);
  stored.contents = std::move(snapshot);
  return stored;
}

StoredSnapshot open_snapshot(const std::string& id, std::string manifest, LayerStore& store) {
  if (sha256_hex(manifest) != id) throw Error(Fault::corrupt, "manifest " + id + " fails its checksum");
  const json fields = json::parse(manifest);
  if (fields.at("version") != kManifestVersion)
    throw Error(Fault::corrupt, "manifest " + id + " has format version " + fields.at("version").dump() +
                                    ", and this release reads version " + std::to_string(kManifestVersion));

  StoredSnapshot stored{.id = id, .manifest = std::move(manifest), .layers = fields.at("layers")};
  const std::vector<std::shared_ptr<Layer>> layers = store.open_all(stored.layers);
  stored.contents = {.kind = fields.at("machine"),
                     .shape = {fields.at("cpus"), fields.at("memory_mib"), fields.at("disk_mib")},
                     .disk_bytes = fields.at("disk_bytes"),
                     .memory = decode_extents(fields.at("memory"), layers),
                     .devices = decode_extents(fields.at("devices"), layers),
                     .disk = decode_extents(fields.at("disk"), layers)};
  hold_memory(stored.contents);
  return stored;
}

}  // namespace tercet::sandbox
