#pragma once

#include <cstdint>
#include <string>

#include "manager/sandbox_info.h"

namespace tercet::sandbox {

enum class Phase : std::uint8_t {
  running,  // without a machine, it is waiting to be restored after a crash or a server's stop
  dozing,   // paused for being idle: any request wakes it, and its timeout runs on
  paused,
};

// What the catalog keeps of a sandbox.
struct SandboxRecord {
  SandboxInfo info;
  Phase phase = Phase::running;
  std::string head;          // the last snapshot, which its machine builds on
  bool never_saved = false;  // its head is still what it was created from
  std::string machine;
  std::uint16_t address = 0;  // the low half of the guest's IPv4 address
  WallTime suspended_at;      // when a server stopped; the next one adds the time in between to the timeout
  std::int64_t generation = 0;
};

inline constexpr char kCachedStepPrefix = 'c';  // of its id

enum class SourceField : std::uint8_t { template_id, build_name, image_digest };

// What the catalog keeps of a template, of a snapshot that a user asked for, or of a build's cached step.
struct SourceRecord {
  SnapshotInfo info;
  ProcessDefaults defaults;
  std::string snapshot;
  std::string requirements;  // of its MachineKind
  std::string image_digest;
  std::string image_layer;
  bool automatic = false;  // built on first use, so it follows the server's default shape

  bool is_template() const { return info.sandbox_id.empty(); }
  bool is_cached_step() const { return info.id.starts_with(kCachedStepPrefix); }
  const std::string& value_of(SourceField field) const {
    if (field == SourceField::template_id) return info.template_id();
    return field == SourceField::build_name ? info.build.name : image_digest;
  }
};

// As JSON. `head`, `snapshot` and `generation` are columns of their own.
std::string encode_record(const SandboxRecord& record);
std::string encode_record(const SourceRecord& record);
// The first version of the catalog whose readers keep all of the record.
int catalog_version_for(const SandboxRecord& record);
SandboxRecord decode_sandbox(const std::string& text);
SourceRecord decode_source(const std::string& text);

}  // namespace tercet::sandbox
