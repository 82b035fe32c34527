#include "loop/guidance.h"

#include <algorithm>

#include "common/error.h"

namespace tercet::agent {
namespace {

// 1,200.50 and 1200.5 are one number.
std::string plain_number(std::string number) {
  std::erase(number, ',');
  if (number.find('.') != std::string::npos) number.erase(number.find_last_not_of('0') + 1);
  if (number.ends_with('.')) number.pop_back();
  while (number.size() > 1 && number[0] == '0' && number[1] != '.') number.erase(0, 1);
  return number;
}

std::optional<std::string> ungrounded_number(const RunState& state, const std::string& answer) {
  static const Pattern grouped(R"((\d{1,3}(?:,\d{3})+\b(?:\.\d+)?|\d+(?:\.\d+)?))");
  static const Pattern ungrouped(R"((\d+(?:\.\d+)?))");  // in a source, the comma may part two fields
  std::vector<std::string> claimed = grouped.find_all(answer);
  std::vector<std::string_view> sources = state.memory.evidence();
  sources.emplace_back(state.start.task);
  sources.insert(sources.end(), state.start.recalled.begin(), state.start.recalled.end());
  for (const std::string_view source : sources) {
    for (const Pattern* numbers : {&grouped, &ungrouped}) {
      if (claimed.empty()) return std::nullopt;
      std::set<std::string> known;
      for (const std::string& number : numbers->find_all(source)) known.insert(plain_number(number));
      std::erase_if(claimed, [&known](const std::string& number) { return known.contains(plain_number(number)); });
    }
  }
  return claimed.empty() ? std::nullopt : std::optional(claimed.front());
}

bool is_due(const Rule& rule, const RunState& state) {
  if (rule.after.empty()) return state.step == 0 && !state.follows_user;
  const auto& last = state.last_call;
  return last && last->failed == rule.failed && (rule.after == "*" || rule.after == last->tool);
}

}  // namespace

Guidance::Guidance(const Help& help) : help_(help.enabled ? help : Help{}), answer_pattern_(help_.answer_pattern) {
  for (const Rule& rule : help_.rules) rules_.push_back({rule, Pattern(rule.task), Pattern(rule.result)});
  for (const Policy& policy : help_.policies) policy_tasks_.emplace_back(policy.task);
}

std::vector<RuleAction> Guidance::rules_that_apply(const RunState& state) const {
  std::vector<RuleAction> actions;
  for (const auto& [rule, task, result] : rules_) {
    auto matched = is_due(rule, state) ? task.search(state.start.task) : std::nullopt;
    if (!matched) continue;
    Captures values = std::move(*matched);
    if (!rule.after.empty() && state.last_call) {
      const std::string& content = state.last_call->content;
      const auto more = result.search(content);
      if (!more) continue;
      for (const auto& [name, value] : *more) values[name] = value;
      values.emplace("result", content);
    }
    values.emplace("task", state.start.task);
    if (rule.call.empty()) {
      actions.push_back({.rule = rule.name, .answer = fill_template(rule.answer.value_or(""), values)});
    } else {
      actions.push_back({rule.name, ToolCall{.name = rule.call, .arguments = fill_json(rule.arguments, values)}});
    }
  }
  return actions;
}

const Policy* Guidance::policy(const RunState& state) const {
  for (std::size_t index = 0; index < policy_tasks_.size(); ++index) {
    if (policy_tasks_[index].search(state.start.task)) return &help_.policies[index];
  }
  return nullptr;
}

std::string Guidance::distrust(const RunState& state, const std::string& answer) const {
  if (!answer_pattern_.search(answer)) return "The answer must match the pattern " + help_.answer_pattern;
  if (const auto number = help_.grounded ? ungrounded_number(state, answer) : std::nullopt) {
    return "The number " + *number + " is in neither the task nor a tool's result. Use only numbers from those.";
  }
  return {};
}

std::optional<std::string> Guidance::fallback(const RunState& state, const std::string& reason) const {
  if (!help_.fallback) return std::nullopt;
  Captures values{{"task", state.start.task}, {"reason", reason}};
  if (state.last_good_result) values["result"] = *state.last_good_result;
  try {
    return fill_template(*help_.fallback, values);
  } catch (const Error&) {
    return std::nullopt;  // it needs a result, and no call has given one
  }
}

std::optional<std::string> exhausted(const Budget& budget, std::int64_t steps, Spent spent) {
  const auto used = [](std::int64_t amount, const std::string& unit) {
    return "its budget of " + std::to_string(amount) + " " + unit + " is spent";
  };
  if (steps >= budget.steps) return used(budget.steps, "steps");
  if (budget.tokens > 0 && spent.tokens >= budget.tokens) return used(budget.tokens, "tokens");
  if (budget.time.count() > 0 && spent.milliseconds >= budget.time.count()) return used(budget.time.count(), "ms");
  return std::nullopt;
}

}  // namespace tercet::agent
