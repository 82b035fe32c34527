#pragma once

#include <array>
#include <mutex>
#include <stop_token>

#include "cluster/fleet_catalog.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// Keeps the manager's sandboxes the same as those that etcd calls this member's. Thread-safe.
class Custody {
 public:
  Custody(Etcd& etcd, Membership& membership, FleetCatalog& catalog, Manager& manager)
      : etcd_(etcd), membership_(membership), catalog_(catalog), manager_(manager) {}

  // Takes a sandbox that is this member's already, or nobody's, or that of one that is gone. False if not yet.
  bool take(const std::string& id);
  // Ends what others have taken, and takes up what was forgotten. In a new term, guests thaw only after the former.
  // False if some of the latter is left.
  bool reconcile();
  void take_orphans(const std::stop_token& stop);  // this member's share of them
  void drain(Departure when, const std::stop_token& stop);

 private:
  std::mutex& turn_for(const std::string& id) { return turns_.at(std::hash<std::string>()(id) % turns_.size()); }
  bool take_seen(const std::string& id, const Etcd::Entry& seen);
  bool settle(const std::string& id);

  Etcd& etcd_;
  Membership& membership_;
  FleetCatalog& catalog_;
  Manager& manager_;
  std::array<std::mutex, 64> turns_;
};

}  // namespace tercet::sandbox
