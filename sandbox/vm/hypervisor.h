#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "image/guest_system.h"
#include "net/network.h"
#include "snapshot/snapshot.h"

namespace tercet::sandbox {

// Whatever a guest writes or moves needlessly, a snapshot has to store; whatever wakes it costs the host.
inline constexpr const char* kFrugalKernelOptions =
    "page_alloc.shuffle=0 init_on_alloc=0 init_on_free=0 transparent_hugepage=madvise "
    "sysctl.vm.compaction_proactiveness=0 nowatchdog";

struct Capture {
  Snapshot snapshot;  // its new layers are still drafts
  std::chrono::microseconds stall{};
};

// One VMM process with its disk and its place on the network. Destroying it ends the process and removes its files.
// One thread uses it at a time.
class Machine {
 public:
  enum class After : std::uint8_t { run, hold };

  virtual ~Machine() = default;
  virtual const std::string& id() const = 0;
  virtual pid_t pid() const = 0;  // of the VMM, which leads a session
  virtual NetworkSlot& network() = 0;
  // The way to the guest's agent, for GuestLink::attach(). It may be taken before restore(), and lasts through
  // captures.
  virtual Fd connect_agent() = 0;

  // Starts a prepared machine where the snapshot stopped.
  virtual void restore(const Snapshot& snapshot) = 0;
  // Until this is called, the VMM ends when this process does.
  virtual void outlive_server() = 0;

  // Saves what has changed. If it throws, the guest runs on and has lost nothing, or ending() says why not.
  virtual Capture capture(After after) = 0;
  // Holds the guest, and saves only its disk.
  virtual Snapshot capture_disk() = 0;
  // The last capture has been committed in this form, on which the next one builds.
  virtual void rebase(const Snapshot& stored) = 0;
  // Has the guest stand still, also after a capture, without waiting for a VMM that is stuck. Never throws.
  virtual void hold() = 0;
  virtual void release() = 0;  // lets a held guest go on

  // Why the guest has ended, if it has. Call it often: it also restarts a guest that waits for room on the host's disk.
  virtual std::optional<std::string> ending() = 0;
  virtual std::string console() = 0;
};

// Keeps an owner of machines from ever being destroyed, which would end them. The process is about to exit.
template <class Owner>
void leave_running(std::unique_ptr<Owner> owner) {
  [[maybe_unused]] static const Owner* volatile reachable = nullptr;
  reachable = owner.release();
}

// Makes machines. Thread-safe, and outlives them.
class Hypervisor {
 public:
  virtual ~Hypervisor() = default;
  virtual const MachineKind& kind() const = 0;
  virtual const std::string& accelerator_reason() const = 0;

  virtual std::unique_ptr<Machine> boot(const GuestSystem& system, const Snapshot& disk) = 0;
  // A machine that can restore any snapshot with these CPUs and this memory. This is the slow part of a restore.
  virtual std::unique_ptr<Machine> prepare(const Shape& shape) = 0;

  // After a restart: takes over a machine whose last committed snapshot is `head`. Null if it no longer runs.
  // If it throws, the machine runs on.
  virtual std::unique_ptr<Machine> adopt(const std::string& id, const Snapshot& head) = 0;
  // After a restart: ends and removes every machine that `keep` does not claim.
  virtual void sweep(const std::function<bool(const std::string& id)>& keep) = 0;
};

}  // namespace tercet::sandbox
