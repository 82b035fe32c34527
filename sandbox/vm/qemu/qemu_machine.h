#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "common/spawn.h"
#include "snapshot/warm_drafts.h"
#include "vm/hypervisor.h"
#include "vm/machine_folder.h"
#include "vm/qemu/command_line.h"
#include "vm/qemu/guest_memory.h"
#include "vm/qemu/nbd_server.h"
#include "vm/qemu/qmp.h"

namespace tercet::sandbox {

// What all of a server's machines share.
struct QemuHost {
  std::filesystem::path program;
  std::filesystem::path machines;  // a folder for each
  MachineKind kind;
  Fd preload;
  Network& network;
  mutable WarmDrafts drafts;
};

class QemuMachine final : public Machine {
 public:
  // Starts QEMU. To boot, it needs `system`, and `disk` unless this is a trial.
  QemuMachine(const QemuHost& host, const Shape& shape, Start start, const GuestSystem* system, const Snapshot* disk);
  // Owns a QEMU that another server started. take_over() makes it usable.
  QemuMachine(const QemuHost& host, std::string id, Occupant occupant);
  // False if QEMU has ended meanwhile.
  bool take_over(int network_slot, const Snapshot& head);

  const std::string& id() const override { return id_; }
  pid_t pid() const override { return process_.pid(); }
  NetworkSlot& network() override { return *slot_; }
  Fd connect_agent() override;
  void restore(const Snapshot& snapshot) override;
  void outlive_server() override { memory_->outlive_server(); }
  Capture capture(After after) override;
  Snapshot capture_disk() override;
  void rebase(const Snapshot& stored) override;
  void hold() override;
  void release() override;
  std::optional<std::string> ending() override;
  std::string console() override;

 private:
  void launch(Start start, const GuestSystem* system);
  void take_control(Fd qmp, Fd mapper);
  void hand_to_vmm(const std::filesystem::path& file) const;
  void renew_device_pipe() const;
  void await_disk();
  Fd freeze_in_device_save();
  Snapshot empty_snapshot() const;
  std::string last_words() const;

  const QemuHost& host_;
  std::string id_;
  MachineKind kind_;
  Shape shape_;
  std::optional<uid_t> account_;
  // Destroyed from the bottom: the process ends before it loses its disk, its slot and its folder.
  MachineFolder folder_;
  std::unique_ptr<NetworkSlot> slot_;
  std::shared_ptr<Disk> disk_;
  std::unique_ptr<NbdServer> disk_server_;
  Fd errors_;
  Fd incoming_;
  Fd agent_;
  Fd late_sink_;  // takes the devices of a capture that was given up
  std::unique_ptr<Qmp> qmp_;
  std::unique_ptr<GuestMemory> memory_;
  Process process_;

  std::string console_;
  bool held_ = false;
  std::optional<Deadline> retry_disk_at_;
  Deadline next_disk_warning_;
};

}  // namespace tercet::sandbox
