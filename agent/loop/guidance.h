#pragma once

#include <optional>
#include <string>
#include <vector>

#include "loop/config.h"
#include "loop/pattern.h"
#include "loop/run_state.h"

namespace tercet::agent {

struct RuleAction {
  std::string rule;
  std::optional<ToolCall> call;
  std::string answer;
};

// An agent's rules, policies and tests of an answer. It does no I/O, and with help turned off it has no opinion.
class Guidance {
 public:
  explicit Guidance(const Help& help);

  std::vector<RuleAction> rules_that_apply(const RunState& state) const;
  const Policy* policy(const RunState& state) const;

  // What is wrong with a final answer, in words for the model; empty if it can be trusted.
  std::string distrust(const RunState& state, const std::string& answer) const;
  std::optional<std::string> fallback(const RunState& state, const std::string& reason) const;

 private:
  struct CompiledRule {
    Rule rule;
    Pattern task;
    Pattern result;
  };

  Help help_;
  std::vector<CompiledRule> rules_;
  std::vector<Pattern> policy_tasks_;
  Pattern answer_pattern_;
};

// Why the run may take no further step, or nothing.
std::optional<std::string> exhausted(const Budget& budget, std::int64_t steps, Spent spent);

}  // namespace tercet::agent
