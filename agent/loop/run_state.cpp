#include "loop/run_state.h"

#include "common/error.h"
#include "loop/mending.h"

namespace tercet::agent {
namespace {

Message next_instruction(const Plan& plan) {
  if (!plan.has_work()) return {.content = "The plan is done. Now give the final answer to the task."};
  return {.content = "Do only step " + std::to_string(plan.done + 1) + " now: " + plan.items[plan.done] +
                     "\nWhen it is done, reply with its result."};
}

const char* heading_of(const Returned& result) {
  if (result.failed) return "Error: ";
  return result.fallback.empty() ? "" : "The agent had no answer that could be trusted, and fell back on: ";
}

struct Fold {
  RunState& state;

  void operator()(const Started& event) const {
    state.start = event;
    state.snapshot = event.snapshot;
  }
  void operator()(const Configured& event) const { state.configuration = event; }
  void operator()(const Forked& event) const {
    state.status = RunStatus::running;
    state.reason.clear();
    state.answer = {};
    if (event.message.empty()) return;
    state.memory.begin_turn({.content = event.message});
    state.later_instructions += "The user added: " + event.message + "\n";
    state.last_call.reset();
    state.follows_user = true;
  }
  void operator()(const Rejected& /*event*/) const {}
  void operator()(const Decided& event) const {
    state.pending.assign(event.calls.begin(), event.calls.end());
    Message message{.role = Role::assistant, .content = event.content, .calls = event.calls};
    // Servers refuse a conversation that holds broken arguments.
    for (ToolCall& call : message.calls) {
      if (!is_json_object(call.arguments)) call.arguments = "{}";
    }
    state.memory.begin_turn(std::move(message));
  }
  void operator()(const Calling& event) const {
    expect(event.id);
    state.calling = true;
  }
  void operator()(const Unsent& event) const {
    expect(event.id);
    state.calling = false;
  }
  void operator()(const Returned& event) const {
    expect(event.id);
    const ToolCall& call = state.pending.front();
    state.memory.add({.role = Role::tool, .content = heading_of(event) + event.content, .call_id = event.id},
                     state.records);
    state.history.add(call, event.content);
    state.last_call = {call.name, event.failed, event.content, event.fallback};
    if (!event.failed) {
      state.last_good_result = event.content;
      state.tools_that_worked.insert(call.name);
    }
    if (!event.snapshot.empty()) state.snapshot = event.snapshot;
    state.pending.pop_front();
    state.calling = false;
  }
  void operator()(const Planned& event) const {
    const bool revised = state.plan.has_value();
    Plan& plan = revised ? *state.plan : state.plan.emplace();
    plan.revisions += revised ? 1 : 0;
    plan.setback = false;
    plan.items.resize(plan.done);
    plan.items.insert(plan.items.end(), event.items.begin(), event.items.end());
    state.memory.begin_turn({.role = Role::assistant, .content = plan.text()});
    state.memory.add(next_instruction(plan));
  }
  void operator()(const Progressed& event) const {
    if (!state.plan || !state.plan->has_work()) throw Error(Fault::corrupt, "the log has progress without a plan");
    ++state.plan->done;
    state.plan->setback = state.last_call && state.last_call->failed;
    state.last_call.reset();
    state.memory.begin_turn({.role = Role::assistant, .content = event.content});
    state.memory.add(next_instruction(*state.plan));
  }
  void operator()(const Answered& event) const {
    state.status = RunStatus::done;
    state.answer = event;
    state.reason = event.reason;
    state.memory.begin_turn({.role = Role::assistant, .content = event.answer});
  }
  void operator()(const Stopped& event) const {
    state.status = event.status;
    state.reason = event.reason;
  }
  void operator()(const Resumed& /*event*/) const {
    state.status = RunStatus::running;
    state.reason.clear();
  }

  void expect(const std::string& id) const {
    if (state.pending.empty() || state.pending.front().id != id) {
      throw Error(Fault::corrupt, "the log speaks of the call " + id + " out of turn");
    }
  }
};

}  // namespace

std::string Plan::text() const {
  std::string text = "Plan:";
  for (std::size_t index = 0; index < items.size(); ++index) {
    text += "\n" + std::to_string(index + 1) + ". " + items[index] + (index < done ? " (done)" : "");
  }
  return text;
}

bool begins_step(const Event& event) {
  return std::holds_alternative<Decided>(event) || std::holds_alternative<Planned>(event) ||
         std::holds_alternative<Progressed>(event) || std::holds_alternative<Answered>(event);
}

void RunState::apply(const Event& event, Spent used) {
  ++records;
  spent.tokens += used.tokens;
  spent.milliseconds += used.milliseconds;
  if (begins_step(event)) {
    ++step;
    follows_user = false;
  }
  std::visit(Fold{*this}, event);
}

}  // namespace tercet::agent
