#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>

#include "common/spawn.h"

namespace tercet::sandbox {

// Since the host booted. Unlike the steady clock it runs on while the host sleeps, as a lease does.
using Uptime = std::chrono::nanoseconds;
Uptime host_uptime();

// The server's hold on the process that freezes a state folder's VMMs when their time is up, and thaws them when it is
// extended. The process outlives the server for as long as any VMM does. For one thread at a time.
class Watchdog {
 public:
  explicit Watchdog(std::filesystem::path state);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { child_.release(); }

  // Returns once that holds. Starts the process if there is none.
  void allow_until(Uptime deadline);
  void replace_if_dead();

 private:
  void connect();

  std::filesystem::path state_;
  Fd tether_;
  Fd socket_;
  Process child_;
  Uptime deadline_{};
};

// The process itself, which this program becomes with the subcommand `watchdog`.
void run_watchdog(const std::filesystem::path& state);

// Returns how many VMMs run under the state folder. They run on unless `visit` ends them.
std::size_t for_each_vmm(const std::filesystem::path& state,
                         const std::function<void(const std::string& machine, Process& vmm)>& visit);

}  // namespace tercet::sandbox
