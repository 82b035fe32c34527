#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "snapshot/extents.h"
#include "snapshot/layer_store.h"
#include "vm/shape.h"

namespace tercet::sandbox {

// What saved memory and device state need of the machine that takes them up.
struct MachineKind {
  std::string hypervisor;  // with the revision of our virtual board
  std::string version;
  std::string accelerator;
  std::string cpu;
  std::string network;

  // In words, what must be equal for a restore. Another version may try, as QEMU reads older state.
  std::string requirements() const;
  std::string differences_from(const MachineKind& host) const;  // empty if the requirements are equal
};

// A machine at one instant. Without memory and devices, it is a disk to boot from.
struct Snapshot {
  MachineKind kind;
  Shape shape;
  std::uint64_t disk_bytes = 0;
  ExtentMap memory;
  ExtentMap devices;
  ExtentMap disk;

  bool has_memory() const { return devices.size() > 0; }
  Snapshot without_memory() const { return {.kind = kind, .shape = shape, .disk_bytes = disk_bytes, .disk = disk}; }
};

// A snapshot whose layers are durable. While it lives, they are not collected.
struct StoredSnapshot {
  std::string id;  // the SHA-256 of the manifest
  std::string manifest;
  std::set<std::string> layers;
  Snapshot contents;
  std::uint64_t written_bytes = 0;  // by this process, to store it
};

// Compacts the chains that have grown past their limits, and seals and syncs every draft.
StoredSnapshot store_snapshot(Snapshot snapshot, LayerStore& store);
StoredSnapshot open_snapshot(const std::string& id, std::string manifest, LayerStore& store);

}  // namespace tercet::sandbox
