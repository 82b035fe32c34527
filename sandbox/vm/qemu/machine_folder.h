#pragma once

#include <filesystem>
#include <optional>

#include "common/spawn.h"
#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// A VMM's working folder, removed with the object. It says who runs there, for the next server.
class MachineFolder {
 public:
  explicit MachineFolder(std::filesystem::path path) : path_(std::move(path)) {}
  MachineFolder(const MachineFolder&) = delete;
  MachineFolder& operator=(const MachineFolder&) = delete;
  ~MachineFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const char* name) const { return path_ / name; }

  void record(const Process& process, int network_slot, const MachineKind& kind) const;

 private:
  std::filesystem::path path_;
};

struct Occupant {
  Process process;
  int network_slot = 0;
  MachineKind kind;
};

// The VMM that still runs in this very folder. A copy of a folder has none.
std::optional<Occupant> occupant_of(const std::filesystem::path& folder);

}  // namespace tercet::sandbox
