#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "cluster/collector.h"
#include "cluster/custody.h"

namespace tercet::sandbox {

// Does what no request asks of a member: tells the others of it, takes orphans, drains it, and collects the bucket.
class Steward {
 public:
  using Describe = std::function<Member()>;
  Steward(Membership& membership, FleetCatalog& catalog, Custody& custody, Collector collector,
          std::chrono::seconds collect_every, Describe describe);

  void report();  // at once

 private:
  using Interval = std::function<std::chrono::milliseconds()>;
  void repeat(const char* what, Interval interval, std::function<void(const std::stop_token&)> duty);
  void reconcile();
  void move_sandboxes(const std::stop_token& stop);
  void collect(const std::stop_token& stop);

  Membership& membership_;
  FleetCatalog& catalog_;
  Custody& custody_;
  Collector collector_;
  Describe describe_;
  std::mutex reporting_;
  bool owes_reconciling_ = false;
  Deadline last_seen_up_ = Clock::now();
  std::vector<std::jthread> threads_;
};

}  // namespace tercet::sandbox
