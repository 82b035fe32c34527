#include "loop/decider.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/error.h"
#include "common/json.h"
#include "loop/mending.h"
#include "loop/wording.h"
#include "tools/schema.h"

namespace tercet::agent {
namespace {

constexpr std::size_t kMaxPlanItems = 20;
constexpr int kMaxPlanRevisions = 2;
constexpr const char* kCutOff = "The reply was cut off at the limit on tokens. Be brief.";
constexpr std::string_view kPlanSchema =
    R"({"type":"object","properties":{"steps":{"type":"array","items":{"type":"string"},"maxItems":20}},)"
    R"("required":["steps"],"additionalProperties":false})";

struct ToolMissing : std::exception {};

std::string names_of(const std::vector<ToolDescription>& tools) {
  std::vector<std::string> names;
  names.reserve(tools.size());
  for (const ToolDescription& tool : tools) names.push_back(tool.name);
  return names.empty() ? "none" : joined(names);
}

// The bad reply and what is wrong with it, in the form that the model knows from tools' errors.
std::vector<Message> correction(const ModelReply& reply, const std::string& problem) {
  std::vector<Message> messages{{.role = Role::assistant, .content = reply.content}};
  for (const ToolCall& call : reply.calls) {
    const std::string id = "rejected_" + std::to_string(messages.size());
    messages[0].calls.push_back({id, call.name, canonical_object(call.arguments).value_or("{}")});
    messages.push_back({.role = Role::tool, .content = "Error, and nothing was called. " + problem, .call_id = id});
  }
  if (reply.calls.empty()) {
    if (reply.content.empty()) messages[0].content = "...";
    messages.push_back({.content = problem});
  }
  return messages;
}

// Mends what it can on the way.
std::string call_problem(ToolCall& call, const std::vector<ToolDescription>& tools) {
  const ToolDescription* tool = tool_meant(call.name, tools);
  if (tool == nullptr)
    return "There is no tool \"" + one_line(call.name) + "\". The tools are: " + names_of(tools) + ".";
  call.name = tool->name;
  const auto object = mended_object(call.arguments);
  if (!object) return "The arguments of " + call.name + " must be one complete JSON object.";
  call.arguments = *object;
  if (argument_problems(tool->schema, call.arguments).empty()) return {};
  const std::string coerced = coerced_arguments(tool->schema, call.arguments);
  const std::string problems = argument_problems(tool->schema, coerced);
  if (!problems.empty()) return "The arguments of " + call.name + " are wrong: " + problems;
  call.arguments = coerced;
  return {};
}

}  // namespace

Decider::Decider(const AgentConfig& agent, const Guidance& guidance, const RunState& state, Offer offer,
                 Counsel counsel)
    : agent_(agent),
      guidance_(guidance),
      state_(state),
      offer_(std::move(offer)),
      counsel_(std::move(counsel)),
      helped_(agent.help.enabled) {}

std::optional<Event> Decider::decide() {
  if (agent_.strategy == Strategy::router && state_.last_call && !state_.last_call->failed) {
    return Answered{state_.last_call->tool, state_.last_call->content, state_.last_call->fallback};
  }
  if (const auto reason = exhausted(agent_.budget, state_.step, state_.spent)) return give_up(*reason);
  try {
    if (auto ruled = by_rule()) return ruled;
    if (offer_.tools.empty() && !offer_.missing.empty()) return std::nullopt;
    if (needs_plan()) {
      return consult(question_for_plan(), [this](Consulted& said, Question&) { return judge_plan(said.reply); });
    }
    return consult(question_for_step(), [this](Consulted& said, Question& question) {
      ModelReply& reply = said.reply;
      if (helped_ && reply.calls.empty()) {
        reply.calls = calls_in_text(reply.content, question.tools);
        if (!reply.calls.empty()) reply.content.clear();
      }
      return reply.calls.empty() ? judge_answer(said, question) : judge_calls(said, question);
    });
  } catch (const ToolMissing&) {
    return std::nullopt;
  }
}

bool Decider::lacks(const std::string& tool, const std::string& user) const {
  if (std::ranges::count(offer_.tools, tool, &ToolDescription::name) > 0) return false;
  if (!offer_.missing.empty()) return true;
  throw Error(Fault::invalid, user + " names the tool \"" + tool + "\", but the agent " + agent_.name +
                                  " has only these: " + names_of(offer_.tools));
}

std::optional<Event> Decider::by_rule() const {
  for (RuleAction& action : guidance_.rules_that_apply(state_)) {
    const std::string by = "rule " + action.rule;
    if (!action.call) return Answered{.by = by, .answer = action.answer};
    if (lacks(action.call->name, by)) throw ToolMissing();
    std::string problem = call_problem(*action.call, offer_.tools);
    if (problem.empty() && state_.history.continues_loop(*action.call, agent_.help.repeats))
      problem = "it is in a loop";
    if (problem.empty()) return Decided{.by = by, .calls = {*action.call}};
    counsel_.notice(joined({by, problem}, " is passed over: "));
  }
  return std::nullopt;
}

std::optional<Event> Decider::consult(Question question, const Judge& judge) {
  const std::vector<Message> asked = question.frame.question;
  for (;; ++question.attempt) {
    Consulted said = counsel_.ask(question);
    const Verdict verdict = judge(said, question);
    if (verdict.event) return verdict.event;
    counsel_.on_rejected({said.reply.content, said.reply.calls, verdict.problem});
    if (const auto reason = exhausted(agent_.budget, state_.step, state_.spent)) return give_up(*reason);
    if (!helped_ || question.attempt >= agent_.help.repairs) {
      return give_up("the model's reply could not be trusted: " + verdict.problem);
    }
    question.frame.question = asked;
    std::ranges::move(correction(said.reply, verdict.problem), std::back_inserter(question.frame.question));
  }
}

bool Decider::needs_plan() const {
  if (agent_.strategy != Strategy::plan) return false;
  return !state_.plan || (state_.plan->setback && state_.plan->revisions < kMaxPlanRevisions);
}

Question Decider::question_for_step() const {
  Question question{.frame = {.instructions = agent_.instructions, .task = state_.start.task}, .tools = offer_.tools};
  Frame& frame = question.frame;
  const auto instruct = [&frame](const std::string& text) {
    frame.instructions += (frame.instructions.empty() ? "" : "\n\n") + text;
  };
  if (agent_.strategy == Strategy::router) instruct("Hand the task to the agent that suits it best, by calling it.");
  if (!offer_.missing.empty()) instruct("The tools of " + joined(offer_.missing) + " cannot be reached at present.");
  if (!state_.start.recalled.empty()) {
    instruct("Notes from your memory, which may or may not bear on the task:\n- " +
             joined(state_.start.recalled, "\n- "));
  }
  frame.standing = state_.later_instructions + (state_.plan ? state_.plan->text() : "");

  question.must_call = agent_.strategy == Strategy::router;
  if (const Policy* policy = guidance_.policy(state_)) {
    std::vector<std::string> allowed = policy->tools;
    std::erase_if(allowed, [&](const std::string& tool) { return lacks(tool, "policy " + policy->name); });
    if (allowed.empty() && !policy->tools.empty()) throw ToolMissing();
    std::erase_if(question.tools, [&](const auto& tool) { return std::ranges::count(allowed, tool.name) == 0; });
    const auto worked = [this](const std::string& tool) { return state_.tools_that_worked.contains(tool); };
    const bool last_chance = !state_.plan || !state_.plan->has_work();
    question.must_call |= policy->require && last_chance && !allowed.empty() && std::ranges::none_of(allowed, worked);
  }
  frame.can_read_results = std::ranges::count(question.tools, kReadResultTool, &ToolDescription::name) > 0;
  return question;
}

Question Decider::question_for_plan() const {
  Question question = question_for_step();
  std::string text =
      state_.plan ? "That step did not work. Plan afresh what is left of the task." : "Plan the task first.";
  text += R"( Reply with JSON only: {"steps": ["...", "..."]}. Use few, short steps.)";
  if (!question.tools.empty()) text += " They can use these tools:";
  for (const ToolDescription& tool : question.tools)
    text += "\n- " + tool.name + ": " + one_line(tool.description, 120);
  if (state_.step == 0) {
    question.frame.task += "\n\n" + text;
  } else {
    question.frame.question = {{.content = text}};
  }
  question.tools.clear();
  question.must_call = false;
  question.reply_schema = kPlanSchema;
  return question;
}

Decider::Verdict Decider::judge_plan(const ModelReply& reply) const {
  const auto items = reply.truncated ? std::nullopt : plan_in_text(reply.content);
  if (items && items->size() <= kMaxPlanItems && (state_.plan || !items->empty())) return {Planned{*items}};
  return {.problem = R"(Give the plan as {"steps": ["...", "..."]}, with 1 to 20 steps.)"};
}

Decider::Verdict Decider::judge_calls(Consulted& consulted, Question& question) const {
  std::vector<ToolCall>& calls = consulted.reply.calls;
  if (agent_.strategy == Strategy::router) calls.resize(1);
  // Blank arguments usually mean none, but not where the reply ended before them.
  if (consulted.reply.truncated && trim_space(calls.back().arguments).empty()) return {.problem = kCutOff};
  for (ToolCall& call : calls) {
    const ToolDescription* tool = tool_meant(call.name, offer_.tools);
    if (tool == nullptr && !offer_.missing.empty()) throw ToolMissing();
    if (agent_.strategy == Strategy::router && tool != nullptr &&
        std::ranges::count(agent_.delegates, tool->name) > 0) {
      call.arguments = dump_json({{"task", joined({state_.start.task, state_.later_instructions},
                                                  state_.later_instructions.empty() ? "" : "\n\n")}});
    }
    if (!helped_) {
      call.arguments = canonical_object(call.arguments).value_or(call.arguments);
    } else if (std::string problem = call_problem(call, question.tools); !problem.empty()) {
      return {.problem = std::move(problem)};
    }
  }
  if (helped_ && state_.history.continues_loop(calls[0], agent_.help.repeats)) {
    if (question.attempt + 1 == agent_.help.repairs && !question.must_call) {
      std::erase_if(question.tools, [&calls](const ToolDescription& tool) { return tool.name == calls[0].name; });
    }
    return {.problem = "You are in a loop: " + calls[0].name +
                       " has already given its result for these arguments. Use that result, and answer."};
  }
  return {Decided{consulted.by, consulted.reply.content, calls}};
}

Decider::Verdict Decider::judge_answer(const Consulted& consulted, const Question& question) const {
  const std::string answer(trim_space(consulted.reply.content));
  const bool final = !state_.plan || !state_.plan->has_work();
  if (helped_) {
    if (question.must_call)
      return {.problem = "Do not answer yet. First call one of: " + names_of(question.tools) + "."};
    if (consulted.reply.truncated) return {.problem = kCutOff};
    if (answer.empty()) return {.problem = "The reply was empty or unreadable. Call a tool, or answer."};
    std::string problem = final ? guidance_.distrust(state_, answer) : "";
    if (!problem.empty()) return {.problem = std::move(problem)};
  }
  if (final) return {Answered{.by = consulted.by, .answer = answer}};
  return {Progressed{answer}};
}

Event Decider::give_up(const std::string& reason) const {
  if (auto answer = guidance_.fallback(state_, reason)) return Answered{"fallback", std::move(*answer), reason};
  return Stopped{RunStatus::gave_up, reason};
}

}  // namespace tercet::agent
