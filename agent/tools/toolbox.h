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

// The tools of a configuration's MCP servers and A2A agents, under names that differ. Threads may share it.
class Toolbox {
 public:
  // Refuses what is outside the boundary, and contacts nothing.
  Toolbox(const Config& config, const NetworkPolicy& network, Links& links, Store& store);
  ~Toolbox();

  // A source that cannot be reached gives the tools that it last gave, in any process, or none; it is asked again
  // once its link is due. Fault::invalid if the configuration is at fault: no such program, a wrong key.
  std::vector<ToolDescription> describe();
  // The links of the sources that have never given their tools.
  std::vector<std::string> missing() const;

  // Reports to the tool's link. While that is backing off, the outcome is not_sent at once. A stop gives in_doubt.
  // Throws only if the call had no effect and a retry cannot help.
  ToolResult call(const ToolCall& call, const std::stop_token& stop = {});
  std::string link_of(const std::string& tool) const;  // "mcp:NAME" or "a2a:NAME"; empty for an unknown tool

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tercet::agent
