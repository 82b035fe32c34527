#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "api/latency_history.h"
#include "cluster/fleet.h"
#include "manager/manager.h"

namespace tercet::sandbox {

// What /metrics shows. Thread-safe.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  void count_request(const std::string& operation, int status);
  void time_operation(const std::string& operation, std::chrono::duration<double> time);
  void time_stall(const std::string& operation, std::chrono::duration<double> time);
  std::string render(const ManagerStatus& status, const Fleet* fleet) const;
  const LatencyHistory& history() const { return history_; }

 private:
  struct Families;
  std::unique_ptr<Families> families_;
  LatencyHistory history_;
};

}  // namespace tercet::sandbox
