#include "loop/catalog.h"

#include <algorithm>

#include "loop/wording.h"
#include "tools/sandbox_tools.h"

namespace tercet::agent {
namespace {

ToolDescription delegate_tool(const AgentConfig& agent) {
  return {agent.name, agent.description.empty() ? "Hands a task to the agent " + agent.name + "." : agent.description,
          R"({"type":"object","properties":{"task":{"type":"string","description":"The whole task, in plain words"}},)"
          R"("required":["task"]})",
          true};
}

ToolDescription read_result_tool() {
  return {kReadResultTool, "Reads on in a result that was shortened.",
          R"({"type":"object","properties":{"record":{"type":"integer","minimum":1},)"
          R"("offset":{"type":"integer","minimum":0}},"required":["record","offset"]})",
          true};
}

ToolDescription send_update_tool() {
  return {kSendUpdateTool, "Sends an urgent update to the operators. It is kept until the link is up.",
          R"({"type":"object","properties":{"text":{"type":"string"}},"required":["text"]})", true};
}

}  // namespace

Catalog::Catalog(Deployment& deployment, const AgentConfig& agent, bool has_long_result) : deployment_(&deployment) {
  const Config& config = deployment.config;
  if (!agent.tools || !agent.tools->empty()) {
    for (ToolDescription& tool : deployment.toolbox.describe()) add(ToolHome::toolbox, std::move(tool));
    offer_.missing = deployment.toolbox.missing();
  }
  for (const LocalTool& tool : deployment.local_tools) add(ToolHome::local, tool.description);
  if (config.sandbox) {
    for (ToolDescription& tool : SandboxTools::describe(*config.sandbox)) add(ToolHome::sandbox, std::move(tool));
  }
  if (deployment.memory && config.memory.tools) {
    for (ToolDescription& tool : MemoryTools::describe()) add(ToolHome::memory, std::move(tool));
  }
  if (config.outbox && config.outbox->tool) add(ToolHome::outbox, send_update_tool());
  if (agent.tools) keep_only(agent, *agent.tools);
  for (const std::string& name : agent.delegates) add(ToolHome::delegate, delegate_tool(deployment.agent(name)));
  if (has_long_result && !homes_.contains(kReadResultTool)) add(ToolHome::log, read_result_tool());
}

void Catalog::add(ToolHome home, ToolDescription tool) {
  if (!homes_.emplace(tool.name, home).second) {
    throw Error(Fault::invalid, "two tools or agents have the name \"" + tool.name + "\"");
  }
  offer_.tools.push_back(std::move(tool));
}

void Catalog::keep_only(const AgentConfig& agent, const std::vector<std::string>& names) {
  const auto unknown = std::ranges::find_if(names, [this](const std::string& name) { return !homes_.contains(name); });
  if (unknown == names.end()) offer_.missing.clear();
  if (unknown != names.end() && offer_.missing.empty()) {
    std::vector<std::string> known;
    known.reserve(homes_.size());
    for (const auto& [name, home] : homes_) known.push_back(name);
    throw Error(Fault::invalid, "the agent " + agent.name + " lists the tool \"" + *unknown +
                                    "\", but there are only these: " + joined(known));
  }
  const auto unlisted = [&names](const std::string& name) { return std::ranges::count(names, name) == 0; };
  std::erase_if(offer_.tools, [&](const ToolDescription& tool) { return unlisted(tool.name); });
  std::erase_if(homes_, [&](const auto& entry) { return unlisted(entry.first); });
}

std::optional<Catalog::Found> Catalog::find(const std::string& tool) const {
  const auto described = std::ranges::find(offer_.tools, tool, &ToolDescription::name);
  if (described == offer_.tools.end()) return std::nullopt;
  Found found{homes_.at(tool), described->idempotent};
  if (found.home == ToolHome::toolbox) found.link = deployment_->toolbox.link_of(tool);
  if (found.home == ToolHome::sandbox) found.link = kSandboxLink;
  if (found.home == ToolHome::memory) found.link = kEmbedderLink;
  return found;
}

}  // namespace tercet::agent
