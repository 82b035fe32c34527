#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "link/http_client.h"
#include "link/links.h"
#include "loop/config.h"
#include "loop/types.h"

namespace tercet::agent {

inline constexpr const char* kSandboxLink = "sandbox";

struct SandboxStep {
  ToolResult result;
  std::string snapshot;  // durable, and to be committed with the result; empty if not_sent or in_doubt
};

// One run's shell and files. A call is a function from one snapshot to the next: a machine that is not known to be
// at the given snapshot is killed, and a new one started from it. Between calls the machine is paused.
class SandboxTools {
 public:
  // `owner` names the run among all that use the server. Refuses a server outside the boundary, and contacts nothing.
  SandboxTools(const SandboxConfig& config, const NetworkPolicy& network, Links& links, std::string owner);
  ~SandboxTools();  // kills the machine; the snapshots stay

  // shell, read_file and write_file. All are idempotent, but for the shell of a sandbox with outbound access.
  static std::vector<ToolDescription> describe(const SandboxConfig& config);

  // `snapshot` is the run's latest committed one, or empty for the template. Throws only if a retry cannot help.
  SandboxStep call(const ToolCall& call, const std::string& snapshot, const std::stop_token& stop = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
