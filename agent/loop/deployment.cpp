#include "loop/deployment.h"

#include <algorithm>

namespace tercet::agent {

NetworkPolicy network_policy(const Config& config) {
  return {Boundary(config.boundary.allow), config.boundary.ca_file};
}

Deployment::Deployment(Config settings, Extensions extensions)
    : config(std::move(settings)),
      network(network_policy(config)),
      store(config.state),
      links(config.link, store, std::move(extensions.on_link_change)),
      models(config, network, links, std::move(extensions.model)),
      toolbox(config, network, links, store),
      local_tools(std::move(extensions.tools)) {
  if (config.sandbox) network.boundary.require("the sandbox server", config.sandbox->url);
  if (config.memory.embedder)
    memory = std::make_unique<MemoryTools>(*config.memory.embedder, config.boundary, links, store);
  for (const AgentConfig& each : config.agents) guidance.emplace(each.name, each.help);
  if (config.outbox) outbox = std::make_unique<OutboxSender>(*config.outbox, network, links, store);
}

const AgentConfig& Deployment::agent(const std::string& name) const {
  const auto found = std::ranges::find(config.agents, name, &AgentConfig::name);
  if (found == config.agents.end()) {
    throw Error(Fault::invalid, "the run belongs to the agent \"" + name + "\", which the configuration does not have");
  }
  return *found;
}

}  // namespace tercet::agent
