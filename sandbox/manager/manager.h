#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/error.h"
#include "common/tool.h"
#include "manager/drive_order.h"
#include "manager/output_log.h"
#include "manager/sandbox_info.h"
#include "net/network.h"
#include "protocol/guest_link.h"
#include "protocol/usage.h"

namespace tercet::sandbox {

class Builder;
class SharedCatalog;
struct SandboxRecord;
class Drives;

struct ManagerOptions {
  std::filesystem::path state;
  std::filesystem::path cache;              // downloads, the guest's kernel and the base image; servers may share it
  std::string hypervisor = "qemu";          // "qemu", "firecracker" or "auto"
  std::string accelerator = "auto";         // "auto", "kvm" or "tcg"
  Shape shape;                              // of templates that are built on first use
  int spare_machines = 16;                  // VMM processes that are started ahead
  int memory_budget_mib = 0;                // for running guests; 0: what the host can spare
  std::chrono::seconds admission_wait{12};  // four tries fit in the SDKs' minute
  int build_cache_mib = 20480;              // for cached steps, and as much again for uploaded files
  std::string image_metadata_key;           // if a new sandbox has this metadata, its value names the image
  bool local_images = false;                // whether a sandbox's template name may be a path on the host
  bool ephemeral = false;                   // sandboxes end with this process, however it ends; templates stay
  NetworkOptions network;
  Progress progress;  // of builds on first use

  SharedCatalog* fleet = nullptr;  // whoever gives it has locked the state folder
  std::string member;              // this one's id there
  int cache_mib = 0;               // of layers that are in the fleet's bucket; 0: any size
};

// In a fleet: the sandbox is not here, or no longer. Nothing has been done.
struct Moved : Error {
  explicit Moved(const std::string& id) : Error(Fault::unavailable, "sandbox " + id + " is moving to another member") {}
};

// When a sandbox may be left to another member.
enum class Departure : std::uint8_t { if_stopped, if_idle, now };

// Whether the caller still waits. It is asked while a guest queues to start, which is given up otherwise.
using StillWanted = std::function<bool()>;

// A running guest. Its sandbox is not idle while this lives.
struct GuestLease {
  SandboxInfo sandbox;
  std::shared_ptr<GuestLink> link;
  std::shared_ptr<void> activity;
  std::shared_ptr<OutputLog> output;
};

struct UsageSample {
  WallTime at;
  GuestUsage usage;
};

struct SnapshotReport {
  SnapshotInfo snapshot;
  std::chrono::microseconds stall{};  // how long the guest stood still
  std::uint64_t written_bytes = 0;
};

struct ForkReport {
  std::vector<std::variant<SandboxInfo, Error>> forks;
  std::chrono::microseconds stall{};
};

struct ManagerStatus {
  std::string accelerator;  // "kvm" or "tcg"
  std::string accelerator_reason;
  std::string network;       // "namespaces" or "user"
  std::string requirements;  // of the snapshots that it restores
  std::size_t running = 0;
  std::size_t paused = 0;
  std::size_t builds = 0;
  std::size_t spare_machines = 0;
  std::size_t layers = 0;
  std::uint64_t layer_bytes = 0;
  std::uint64_t cache_hits = 0;
  std::uint64_t cache_misses = 0;
  std::uint64_t cache_evictions = 0;
  std::uint64_t cache_evicted_bytes = 0;
  std::uint64_t crashes = 0;
  std::uint64_t memory_bytes = 0;       // the budget for running guests
  std::uint64_t used_memory_bytes = 0;  // what they take of it
  std::uint64_t free_memory_bytes = 0;  // what admission could still give
  std::size_t waiting = 0;              // for admission
};

// Every sandbox of one state folder. All methods are thread-safe, block until done, and throw Error.
class Manager {
 public:
  // Locks the folder (Fault::conflict if it is in use), adopts running machines and restores crashed ones.
  explicit Manager(ManagerOptions options);
  ~Manager();  // stops

  // Saves running sandboxes so that the next start resumes them, and leaves no process. False if one could not be
  // saved: it runs on, for the next start to adopt. No other method may follow.
  bool stop();

  const std::string& origin_name(const SandboxOptions& options) const;  // what create() would start from
  SandboxInfo create(const SandboxOptions& options, std::chrono::seconds timeout, const DriveOrders& drives = {},
                     const StillWanted& wanted = {});
  SandboxInfo get(const std::string& id) const;
  std::vector<SandboxInfo> list() const;  // in a fleet, of every member
  std::vector<SandboxInfo> list_own() const;
  void remove(const std::string& id);
  void set_timeout(const std::string& id, std::chrono::seconds timeout);
  void set_outbound(const std::string& id, const OutboundRules& rules);

  // Durable on return. False if it was paused already. Without memory, it boots afresh from its disk on resume.
  bool pause(const std::string& id, bool keep_memory = true);
  // False if it was running already; then the timeout is only ever extended.
  bool resume(const std::string& id, std::chrono::seconds timeout, const StillWanted& wanted = {});
  ForkReport fork(const std::string& id, int count, std::chrono::seconds timeout, const StillWanted& wanted = {});

  // Durable on return. A name that is in use moves to the new snapshot.
  SnapshotReport snapshot(const std::string& id, const std::string& name = "");
  std::vector<SnapshotInfo> snapshots() const;  // templates too, newest first
  std::optional<SnapshotInfo> find_snapshot(const std::string& id_or_name) const;
  void remove_snapshot(const std::string& id_or_name);
  // Fetches the image anew, and boots it once. The name may be the image's own.
  SnapshotInfo build_template(const std::string& name, const std::string& image, std::optional<Shape> shape,
                              const Progress& progress);
  Builder& builder();  // makes templates from recipes

  // Resumes the sandbox if it may do so by itself; otherwise a paused one is Fault::conflict.
  GuestLease guest(const std::string& id, const StillWanted& wanted = {});
  std::vector<UsageSample> usage(const std::string& id);  // oldest first
  std::string console(const std::string& id) const;       // the end of the guest kernel's log
  std::shared_ptr<const OutputLog> output(const std::string& id) const;

  // For a fleet, which decides what is whose.
  bool holds(const std::string& id) const;
  bool lacks_room_for(const std::string& id) const;  // it has no machine, and could not have one at once
  void take_up(SandboxRecord record);
  bool hand_over(const std::string& id, Departure when);  // saves it first
  void abandon(const std::string& id);                    // another member has it: its machine ends unsaved

  // Whether such a guest could start without waiting for memory. What has waited in vain throws Fault::busy.
  bool has_room(const Shape& shape) const;
  ManagerStatus status() const;
  const ManagerOptions& options() const;

 private:
  SandboxInfo start_from_source(const SandboxOptions& options, std::chrono::seconds timeout, Drives& drives,
                                const StillWanted& wanted);

  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace tercet::sandbox
