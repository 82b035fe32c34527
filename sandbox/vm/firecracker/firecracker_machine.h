#pragma once

#include <filesystem>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "snapshot/disk.h"
#include "snapshot/warm_drafts.h"
#include "vm/firecracker/firecracker_api.h"
#include "vm/firecracker/jail.h"
#include "vm/firecracker/memory_files.h"
#include "vm/firecracker/vsock_dialer.h"
#include "vm/hypervisor.h"

namespace tercet::sandbox {

// What all of a server's machines share.
struct FirecrackerHost {
  JailPrograms programs;
  std::filesystem::path machines;  // a folder for each
  MachineKind kind;
  Network& network;
  WarmDrafts drafts;
  OriginFiles origins;
};

class FirecrackerMachine final : public Machine {
 public:
  // Starts Firecracker, with no guest yet. To boot, it needs `system`, and `disk` unless this is a trial.
  FirecrackerMachine(FirecrackerHost& host, const Shape& shape, const GuestSystem* system, const Snapshot* disk);
  // Owns a Firecracker that another server started. take_over() makes it usable.
  FirecrackerMachine(FirecrackerHost& host, std::string id, Occupant occupant);
  ~FirecrackerMachine() override { end(); }
  // False if the guest is lost.
  bool take_over(int network_slot, const Snapshot& head);

  const std::string& id() const override { return id_; }
  pid_t pid() const override { return process_.pid(); }
  NetworkSlot& network() override { return *slot_; }
  Fd connect_agent() override;
  void restore(const Snapshot& snapshot) override;
  void outlive_server() override { jail_->outlive_server(); }
  Capture capture(After after) override;
  Snapshot capture_disk() override;
  void rebase(const Snapshot& stored) override;
  void hold() override;
  void release() override;
  std::optional<std::string> ending() override;
  std::string console() override;

 private:
  enum class Guest : std::uint8_t {
    absent,
    running,
    paused,        // or asked to pause, without an answer
    paused_saved,  // and its vsock has been reset
  };

  void launch(std::uint64_t room);
  void boot(const GuestSystem& system, const Snapshot* disk);
  void open_disk(const Snapshot& snapshot, std::optional<ServedFile::Connection> adopted = std::nullopt);
  FirecrackerApi api() const;
  void now_running();
  void pause();
  void spare_the_vsock();
  void save_memory(Snapshot& into);
  std::optional<Error> disk_obstacle() const;
  Snapshot empty_snapshot() const;
  void read_console();
  std::string last_words();
  void end() noexcept;

  FirecrackerHost& host_;
  std::string id_;
  MachineKind kind_;
  Shape shape_;
  // Destroyed from the bottom: the process ends before it loses its files, its slot and its folder.
  MachineFolder folder_;
  std::unique_ptr<NetworkSlot> slot_;
  std::unique_ptr<Disk> disk_;
  std::unique_ptr<ServedFile> disk_file_;
  std::unique_ptr<ChangesFile> changes_;
  std::shared_ptr<OriginFile> origin_;
  std::unique_ptr<Jail> jail_;
  Process process_;
  std::unique_ptr<VsockDialer> dialer_;
  std::future<void> holding_;

  Guest guest_ = Guest::absent;
  bool held_ = false;
  bool release_owed_ = false;  // once its disk works again
  ExtentMap memory_;           // as of the last save, or the restore
  bool memory_is_last_capture_ = false;
  bool lost_track_ = false;  // Firecracker no longer knows which pages differ from that
  std::string console_;
  bool shut_down_ = false;
  Deadline next_disk_warning_;
};

}  // namespace tercet::sandbox
