#include "loop/config_agents.h"

#include <algorithm>
#include <functional>

#include "common/encoding.h"
#include "common/error.h"
#include "loop/pattern.h"
#include "loop/wording.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxHierarchyDepth = 8;

void check_template(const TomlSection& section, std::string_view key, const std::function<void()>& fill) {
  try {
    fill();
  } catch (const Error& error) {
    section.refuse(key, error.what());
  }
}

Rule read_rule(TomlSection& section, std::size_t number) {
  Rule rule{.name = std::to_string(number)};
  section.text("name", rule.name);
  section.pattern("task", rule.task);
  section.text("after", rule.after);
  section.pattern("result", rule.result);
  section.flag("failed", rule.failed);
  section.text("call", rule.call);
  section.json("arguments", rule.arguments);
  section.text("answer", rule.answer);
  section.finish();
  if (rule.call.empty() != rule.answer.has_value()) section.refuse("call", "or answer must be given, and not both");
  if (rule.after.empty() && (rule.failed || !rule.result.empty())) {
    section.refuse("after", "must name the tool whose result the rule looks at, or be \"*\"");
  }

  Captures names = Pattern(rule.task).groups();
  names.merge(Pattern(rule.result).groups());
  names["task"];
  if (!rule.after.empty()) names["result"];
  check_template(section, "arguments", [&] { fill_json(rule.arguments, names); });
  check_template(section, "answer", [&] { fill_template(rule.answer.value_or(""), names); });
  return rule;
}

Policy read_policy(TomlSection& section, std::size_t number) {
  Policy policy{.name = std::to_string(number)};
  section.text("name", policy.name);
  section.pattern("task", policy.task);
  section.texts("tools", policy.tools);
  section.flag("require", policy.require);
  section.finish();
  if (section.find("tools") == nullptr) section.refuse("tools", "is missing");
  return policy;
}

// The tables that stand at the top of the file for the main agent, and under its name for another.
void read_limits_and_help(TomlSection& parent, AgentConfig& agent) {
  if (auto budget = parent.section("budget")) {
    budget->integer("steps", agent.budget.steps, 1);
    budget->integer("tokens", agent.budget.tokens, 0);
    budget->seconds("time", agent.budget.time);
    budget->finish();
  }
  Help& help = agent.help;
  if (auto section = parent.section("help")) {
    section->flag("enabled", help.enabled);
    section->integer("repairs", help.repairs, 0, 20);
    section->integer("repeats", help.repeats, 0, 100);
    section->pattern("answer_pattern", help.answer_pattern);
    section->flag("grounded", help.grounded);
    section->text("fallback", help.fallback);
    section->finish();
    check_template(*section, "fallback",
                   [&] { fill_template(help.fallback.value_or(""), {{"task", ""}, {"result", ""}, {"reason", ""}}); });
  }
  for (TomlSection& rule : parent.sections("rule")) help.rules.push_back(read_rule(rule, help.rules.size() + 1));
  for (TomlSection& policy : parent.sections("policy")) {
    help.policies.push_back(read_policy(policy, help.policies.size() + 1));
  }
}

void read_role(TomlSection& section, AgentConfig& agent) {
  section.text("description", agent.description);
  section.text("instructions", agent.instructions);
  std::string strategy = "react";
  section.text("strategy", strategy);
  const std::map<std::string, Strategy> strategies{{"react", Strategy::react},
                                                   {"plan", Strategy::plan},
                                                   {"plan-and-execute", Strategy::plan},
                                                   {"router", Strategy::router}};
  const auto found = strategies.find(lower_case(strategy));
  if (found == strategies.end()) section.refuse("strategy", "must be react, plan or router");
  agent.strategy = found->second;
  if (section.find("tools") != nullptr) section.texts("tools", agent.tools.emplace());
  section.texts("delegates", agent.delegates);
  if (agent.strategy == Strategy::router && !agent.tools) {
    if (agent.delegates.empty()) section.refuse("delegates", "is missing: a router needs agents to choose from");
    agent.tools.emplace();
  }
}

void check_hierarchy(const TomlSection& file, const std::vector<AgentConfig>& agents) {
  // Each round finds the agents that have one more level of delegates below them.
  std::vector<std::string> deep;
  deep.reserve(agents.size());
  for (const AgentConfig& agent : agents) deep.push_back(agent.name);
  for (std::size_t depth = 0; depth < kMaxHierarchyDepth; ++depth) {
    std::vector<std::string> deeper;
    for (const AgentConfig& agent : agents) {
      for (const std::string& name : agent.delegates) {
        if (std::ranges::find(agents, name, &AgentConfig::name) == agents.end()) {
          file.refuse("agents." + name, "is missing, and the agent " + agent.name + " delegates to it");
        }
      }
      if (std::ranges::find_first_of(agent.delegates, deep) != agent.delegates.end()) deeper.push_back(agent.name);
    }
    deep = std::move(deeper);
  }
  if (!deep.empty()) {
    file.refuse("agents", "delegate in a circle, or more than " + std::to_string(kMaxHierarchyDepth) +
                              " levels deep: " + joined(deep));
  }
}

}  // namespace

void check_name(const TomlSection& section, std::string_view key, const std::string& name) {
  static const Pattern allowed("^[A-Za-z0-9_-]{1,64}$");
  if (!allowed.search(name)) section.refuse(key, "needs a name of 1 to 64 letters, digits, - and _");
}

std::vector<AgentConfig> read_agents(TomlSection& file) {
  std::vector<AgentConfig> agents(1);
  if (auto main = file.section("agent")) {
    main->text("name", agents[0].name);
    check_name(*main, "name", agents[0].name);
    read_role(*main, agents[0]);
    main->finish();
  }
  read_limits_and_help(file, agents[0]);

  if (auto others = file.section("agents")) {
    for (const std::string& name : others->keys()) {
      check_name(*others, name, name);
      if (name == agents[0].name) others->refuse(name, "has the name of the main agent");
      auto section = others->section(name);
      if (!section) continue;
      AgentConfig agent{.name = name, .budget = agents[0].budget, .help = {.enabled = agents[0].help.enabled}};
      read_role(*section, agent);
      read_limits_and_help(*section, agent);
      section->finish();
      agents.push_back(std::move(agent));
    }
  }
  check_hierarchy(file, agents);
  return agents;
}

}  // namespace tercet::agent
