#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/json.h"
#include "loop/history.h"
#include "loop/runner.h"
#include "loop/tokens.h"
#include "loop/wording.h"

// How a call reaches each kind of tool.
// NOLINTBEGIN(misc-no-recursion): a delegate is driven by its caller, and a hierarchy's depth is bounded
namespace tercet::agent {
namespace {

std::string text_argument(const ToolCall& call, const char* name) {
  const Json value = parse_json(call.arguments).value(name, Json());
  return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace

Runner::Called Runner::dispatch(const ToolCall& call, const Catalog::Found& tool) {
  // Breaking off a call that cannot be repeated would only put it in doubt.
  const std::stop_token stop = tool.idempotent ? hierarchy_.options.stop : std::stop_token();
  switch (tool.home) {
    case ToolHome::toolbox:
      return {deployment_.toolbox.call(call, stop)};
    case ToolHome::local:
      return {call_local(call)};
    case ToolHome::sandbox: {
      SandboxStep step = hierarchy_.sandbox->call(call, state().snapshot, stop);
      return {std::move(step.result), std::move(step.snapshot)};
    }
    case ToolHome::memory:
      return {deployment_.memory->call(call)};
    case ToolHome::delegate:
      return delegate(call);
    case ToolHome::log:
      return {read_result(call)};
    case ToolHome::outbox:
      break;
  }
  return {send_update(call)};
}

// The delegate's run has an id that follows from the call, so making the call again resumes it.
Runner::Called Runner::delegate(const ToolCall& call) {
  const std::string task = text_argument(call, "task");
  if (task.empty()) return {{Outcome::failed, "give the agent its task, as the string \"task\""}};
  Runner below(deployment_, hierarchy_, delegated_run_id(journal_.run(), state().step, call.id), journal_.run(),
               {.task = task, .agent = call.name, .snapshot = state().snapshot});
  const RunReport report = below.drive();
  if (report.status != RunStatus::done && report.status != RunStatus::gave_up) throw Halt(report.status, report.reason);
  journal_.spend(report.tokens);
  const bool done = report.status == RunStatus::done;
  return {{done ? Outcome::done : Outcome::failed, done ? report.answer : "the agent gave up: " + report.reason},
          below.state().snapshot,
          done ? report.reason : ""};
}

ToolResult Runner::call_local(const ToolCall& call) const {
  const auto tool = std::ranges::find_if(deployment_.local_tools,
                                         [&call](const LocalTool& each) { return each.description.name == call.name; });
  try {
    return tool->function(call);
  } catch (const std::exception& error) {
    return {Outcome::in_doubt, error.what()};
  }
}

ToolResult Runner::read_result(const ToolCall& call) const {
  const Json arguments = parse_json(call.arguments);
  const Json record = arguments.value("record", Json());
  const Json offset = arguments.value("offset", Json(0U));
  if (!record.is_number_unsigned() || !offset.is_number_unsigned() || record.get<std::int64_t>() < 1 ||
      record.get<std::int64_t>() > state().records) {
    return {Outcome::failed, "there is no such record or offset"};
  }
  const Event event = decode_event(deployment_.store.record(journal_.run(), record.get<std::int64_t>())).event;
  const auto* result = std::get_if<Returned>(&event);
  if (result == nullptr) return {Outcome::failed, "that record is not a result"};
  const std::string_view content = result->content;
  const std::size_t start = character_start(content, offset.get<std::size_t>());
  const std::string_view page = head_within(content.substr(start), deployment_.models.largest_prompt() / 3);
  const std::size_t end = start + page.size();
  return {Outcome::done,
          std::string(page) + (end < content.size() ? "\n[more from offset " + std::to_string(end) + "]" : "\n[end]")};
}

// The row is committed with the call's result.
ToolResult Runner::send_update(const ToolCall& call) {
  const std::string text = text_argument(call, "text");
  if (text.empty()) return {Outcome::failed, "give the update as the string \"text\""};
  journal_.post(Priority::critical, call.id,
                dump_json({{"run", journal_.run()}, {"step", state().step}, {"kind", "update"}, {"summary", text}}));
  return {Outcome::done, "The update is queued."};
}

}  // namespace tercet::agent
// NOLINTEND(misc-no-recursion)
