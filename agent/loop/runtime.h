#pragma once

#include <memory>
#include <string>

#include "loop/deployment.h"

namespace tercet::agent {

inline constexpr std::size_t kMaxTaskBytes = 16 << 20;

// Runs a configuration's agents, and sends its outbox while it lives. Threads may share it.
// A run that has a live writer is Fault::conflict. An error also leaves its run `failed`, which can be resumed.
class Runtime {
 public:
  explicit Runtime(Config config, Extensions extensions = {});

  RunReport run(const std::string& task, const RunOptions& options = {});
  // A delegate's run is resumed through its caller, whose report this is.
  RunReport resume(const std::string& run, const RunOptions& options = {});
  RunReport report(const std::string& run) const;

  // Goes on sending for the outbox's `linger`. Returns how many messages are left.
  std::int64_t flush_outbox();

  Store& store() { return deployment_.store; }
  const Config& config() const { return deployment_.config; }

 private:
  RunReport drive(const std::string& run, const std::string& task, const RunOptions& options);

  Deployment deployment_;
};

}  // namespace tercet::agent
