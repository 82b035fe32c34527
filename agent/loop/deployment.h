#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "link/outbox.h"
#include "loop/guidance.h"
#include "loop/memory_tools.h"
#include "loop/models.h"
#include "tools/toolbox.h"

namespace tercet::agent {

struct LocalTool {
  ToolDescription description;
  ToolFunction function;
};

// What a program adds to its configuration.
struct Extensions {
  std::vector<LocalTool> tools;
  ModelFunction model;
  Links::Observer on_link_change;
};

// What all the runs of one configuration share. Making it refuses whatever is outside the boundary.
struct Deployment {
  Deployment(Config settings, Extensions extensions);

  const AgentConfig& agent(const std::string& name) const;

  Config config;
  NetworkPolicy network;
  Store store;
  Links links;
  Models models;
  Toolbox toolbox;
  std::unique_ptr<MemoryTools> memory;
  std::vector<LocalTool> local_tools;
  std::map<std::string, Guidance> guidance;  // by agent
  std::unique_ptr<OutboxSender> outbox;
};

NetworkPolicy network_policy(const Config& config);

}  // namespace tercet::agent
