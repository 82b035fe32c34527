#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "common/spawn.h"
#include "vm/firecracker/keeper.h"
#include "vm/firecracker/served_file.h"
#include "vm/machine_folder.h"

namespace tercet::sandbox {

struct JailPrograms {
  std::filesystem::path firecracker;  // with no symbolic link in it
  std::filesystem::path jailer;
  Fd keeper;
};

// A Firecracker under its jailer, with the keeper beside it. The jail is a small file system in memory. The VMM owns
// it, so no name in it is trusted.
class Jail {
 public:
  // Starts both. `room` is for the files that are put into the jail.
  Jail(const JailPrograms& programs, const MachineFolder& folder, int network_namespace, uid_t account,
       std::uint64_t room);
  // Of a VMM that another server started. Fault::not_found if its keeper has ended.
  Jail(const MachineFolder& folder, const Process& vmm);
  Jail(const Jail&) = delete;
  Jail& operator=(const Jail&) = delete;

  Process take_vmm() { return std::move(started_); }
  void outlive_server() const;

  void put(const char* name, std::string_view contents) const;
  void remove(const char* name) const;
  std::string take(const char* name, std::uint64_t most_bytes) const;
  // A path that leads to this socket and to nothing else, while `pin` is open. Fault::unavailable if there is none.
  std::filesystem::path socket_path(const char* name, Fd& pin) const;

  // Mounts the file in the jail, and has the keeper hold its connection.
  void serve(const char* name, const ServedFile& file, KeeperFd number) const;
  void keep(int descriptor, int number) const;
  Fd kept(int number) const;  // empty if there is none
  ServedFile::Connection kept_connection(KeeperFd number) const { return {kept(number), kept(number + 1)}; }

  // Whatever the VMM has printed since the last call: the guest's console, and its own errors.
  std::string read_output() const;

 private:
  Process started_;
  Process keeper_;
  Fd to_keeper_;
  Fd vmm_;
  Fd root_;
  Fd output_;
};

// Without its keeper, a VMM cannot be left waiting for a file that nobody serves.
void end_keeper_of(const std::filesystem::path& folder);

}  // namespace tercet::sandbox
