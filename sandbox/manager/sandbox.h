#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "manager/services.h"

namespace tercet::sandbox {

// One sandbox's life. Every change of phase is committed to the catalog first, and then takes effect.
//
//            pause, timeout            idle
//   paused <---------------- running --------> dozing      A running sandbox whose machine has gone is restored from
//          ---------------->         <--------             its head. Any phase can end in removal.
//            resume, request           request
//
// Thread-safe. Transitions take turns; info() and leases on a running guest do not wait for them.
class Sandbox : public std::enable_shared_from_this<Sandbox> {
 public:
  Sandbox(Services& services, SandboxRecord record);

  void start(const StoredSnapshot& origin, const StillWanted& wanted);  // a new sandbox
  std::string adopt();  // after a restart; returns the id of its machine, if it still has one
  void suspend();       // for the server's stop: the next server restores it

  // In a fleet. Once it has left, it counts as removed here.
  void inherit();  // from another member
  bool hand_over(Departure when);
  void abandon();
  bool lacks_room() const;

  SandboxInfo info() const;
  bool paused() const;
  bool removed() const;
  Error not_found() const;  // says so if a crash removed it
  void refuse_if_gone() const;

  void remove();
  void set_timeout(std::chrono::seconds timeout);
  void set_outbound(const OutboundRules& rules);
  bool pause(bool keep_memory);
  bool resume(std::chrono::seconds timeout, const StillWanted& wanted);

  struct Checkpoint {
    StoredSnapshot snapshot;
    std::chrono::microseconds stall{};
  };
  // Of a sandbox that is not running, its head. `source` is completed, and committed with it.
  Checkpoint checkpoint(SourceRecord* source);

  GuestLease lease(const StillWanted& wanted);
  std::vector<UsageSample> usage();
  std::string console();
  std::shared_ptr<const OutputLog> output() const { return output_; }

  // Timeouts, idleness, crashes, and snapshots and samples that are due. The first is quick and never waits.
  bool needs_care();
  void care();

 private:
  enum class Chore : std::uint8_t {
    none,
    erase,
    recommit,
    recover,
    expire,
    restore,
    relieve,
    doze,
    checkpoint,
    sample
  };

  std::unique_lock<std::mutex> take_turn();
  static WallTime wall_now() { return std::chrono::system_clock::now(); }
  void require_lease() const;
  void commit(SandboxRecord next, Sync sync, const StoredSnapshot* head = nullptr,
              const SourceRecord* source = nullptr);
  void set_live(bool live);
  GuestIdentity identity() const;

  void run(const StoredSnapshot& head, std::optional<std::chrono::seconds> timeout, Patience patience,
           const StillWanted& wanted);
  void wake(std::optional<std::chrono::seconds> timeout, Patience patience, const StillWanted& wanted = {});
  void stop(Phase phase, bool keep_memory);
  void drop_machine();
  void erase(std::string epitaph = "");
  void leave();
  void recommit();
  Checkpoint save(SourceRecord* source);
  void become_paused(bool keep_memory);

  bool has_ended();
  void recover();
  void settle();
  void refuse_if_crashed();

  void expire();
  void restore();
  void hold();
  void relieve();
  void doze();
  void sample();
  std::optional<GuestLease> lease_if_live();
  Chore next_chore();

  Services& services_;
  const std::shared_ptr<GuestLink> link_ = std::make_shared<GuestLink>();
  const std::shared_ptr<OutputLog> output_ = std::make_shared<OutputLog>();

  std::mutex turn_;                              // held for a whole transition; guards this group
  std::unique_ptr<Admission::Tenancy> tenancy_;  // whenever there is a machine
  std::unique_ptr<Machine> machine_;
  bool held_ = false;               // until the host has memory for it
  bool link_matches_head_ = false;  // the guest was paused under this link, so its streams can go on
  std::optional<std::string> ending_;
  std::string last_console_;
  std::deque<Deadline> recent_crashes_;
  int failed_restores_ = 0;
  Deadline checkpointed_at_;
  Deadline next_attempt_;
  int failed_chores_ = 0;
  bool in_doubt_ = false;             // a commit has failed, and yet the fleet may have it
  std::atomic<bool> doomed_ = false;  // its removal has failed, after its link was closed

  mutable std::mutex state_;  // held briefly; guards this group. Whoever has the turn may read record_ without it
  SandboxRecord record_;
  bool live_ = false;
  bool removed_ = false;
  bool moved_ = false;
  std::string epitaph_;
  int leases_ = 0;
  Deadline used_at_;
  Deadline sampled_at_;
  std::deque<UsageSample> samples_;
};

}  // namespace tercet::sandbox
