#pragma once

#include <filesystem>
#include <optional>

#include "common/spawn.h"
#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// Under root, each VMM has an account of its own, in a range that systemd and container tools leave unused.
inline constexpr uid_t kFirstVmmAccount = 0x7e000000;
// A jailed VMM cannot work in its folder, and prints to this pipe in it.
inline constexpr const char* kOutputPipe = "output";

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

bool belongs_to(const Process& process, const std::filesystem::path& folder);
// The VMM that still runs in this very folder. A copy of a folder has none.
std::optional<Occupant> occupant_of(const std::filesystem::path& folder);

}  // namespace tercet::sandbox
