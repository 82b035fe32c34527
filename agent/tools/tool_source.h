#pragma once

#include <chrono>
#include <memory>
#include <stop_token>
#include <vector>

#include "link/http_client.h"
#include "loop/config.h"
#include "loop/types.h"

namespace tercet::agent {

// Somewhere that tools live. It connects at its first use, and again after a failure. Threads may share it.
class ToolSource {
 public:
  virtual ~ToolSource() = default;

  // Fault::unavailable if a retry may work, and Fault::invalid if the configuration is at fault.
  virtual std::vector<ToolDescription> list() = 0;
  // Throws only if the call had no effect and a retry cannot help, as for a host outside the boundary.
  virtual ToolResult call(const ToolCall& call, const std::stop_token& stop) = 0;
};

// These check the configuration and the boundary (Fault::invalid), and contact nothing.
std::unique_ptr<ToolSource> make_mcp_source(const McpConfig& config, const NetworkPolicy& network);
std::unique_ptr<ToolSource> make_a2a_source(const A2aConfig& config, const NetworkPolicy& network);

}  // namespace tercet::agent
