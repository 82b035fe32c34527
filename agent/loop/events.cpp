#include "loop/events.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/json.h"
#include "loop/wording.h"

namespace tercet::agent {
namespace {

constexpr std::array<std::string_view, 7> kStatusNames{"running", "done",        "in_doubt", "waiting",
                                                       "gave_up", "interrupted", "failed"};

}  // namespace

std::string_view to_string(RunStatus status) { return kStatusNames.at(static_cast<std::size_t>(status)); }

// NOLINTBEGIN(misc-use-internal-linkage): the JSON library finds these in their types' namespace
void to_json(Json& json, RunStatus status) { json = to_string(status); }

void from_json(const Json& json, RunStatus& status) {
  const auto index = std::ranges::find(kStatusNames, json.get<std::string>()) - kStatusNames.begin();
  status = index < std::ssize(kStatusNames) ? static_cast<RunStatus>(index) : RunStatus::failed;
}

// These names are the stored format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ToolCall, id, name, arguments)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Started, version, task, agent, snapshot, recalled)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Configured, toml, folder, state)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Forked, origin, message)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rejected, content, calls, problem)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Decided, by, content, calls)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Calling, id, tool)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Unsent, id, cause)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Returned, id, failed, content, snapshot, settled, fallback)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Planned, items)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progressed, content)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answered, by, answer, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stopped, status, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Resumed, from)
// NOLINTEND(misc-use-internal-linkage)

namespace {

template <std::size_t Index = 0>
Event event_of_kind(const std::string& kind, const Json& body) {
  if constexpr (Index == std::variant_size_v<Event>) {
    throw Error(Fault::corrupt, "the log has a record of the kind \"" + kind + "\", which needs a newer release");
  } else {
    using Candidate = std::variant_alternative_t<Index, Event>;
    return kind == Candidate::kKind ? Event(body.get<Candidate>()) : event_of_kind<Index + 1>(kind, body);
  }
}

struct Summary {
  std::string operator()(const Started& event) const { return event.task; }
  std::string operator()(const Configured& event) const { return "in " + event.folder; }
  std::string operator()(const Forked& event) const { return "from " + event.origin + " " + event.message; }
  std::string operator()(const Rejected& event) const { return event.problem; }
  std::string operator()(const Decided& event) const {
    std::vector<std::string> calls;
    calls.reserve(event.calls.size());
    for (const ToolCall& call : event.calls) calls.push_back(call.name + " " + one_line(call.arguments));
    return joined(calls, "; ") + " (" + event.by + ")";
  }
  std::string operator()(const Calling& event) const { return event.tool + " as " + event.id; }
  std::string operator()(const Unsent& event) const { return event.cause; }
  std::string operator()(const Returned& event) const {
    return std::string(event.settled ? "(settled) " : "") + (event.failed ? "failed: " : "") + one_line(event.content);
  }
  std::string operator()(const Planned& event) const { return joined(event.items, "; "); }
  std::string operator()(const Progressed& event) const { return event.content; }
  std::string operator()(const Answered& event) const {
    return one_line(event.answer) + " (" + event.by + (event.reason.empty() ? "" : ": " + event.reason) + ")";
  }
  std::string operator()(const Stopped& event) const {
    return std::string(to_string(event.status)) + ": " + event.reason;
  }
  std::string operator()(const Resumed& event) const { return "it was " + std::string(to_string(event.from)); }
};

}  // namespace

Entry encode_event(std::int64_t step, const Event& event, Spent spent) {
  return std::visit(
      [&](const auto& typed) {
        Json body = typed;
        if (spent.tokens > 0) body["tokens"] = spent.tokens;
        if (spent.milliseconds > 0) body["ms"] = spent.milliseconds;
        return Entry{.step = step, .kind = std::string(typed.kKind), .body = dump_json(body)};
      },
      event);
}

LoggedEvent decode_event(const Entry& entry) {
  try {
    const Json body = Json::parse(entry.body);
    if (const int version = body.value("version", kEventsVersion); version > kEventsVersion) {
      throw Error(Fault::corrupt, "the run's log has version " + std::to_string(version) +
                                      ", and this release reads up to " + std::to_string(kEventsVersion));
    }
    return {event_of_kind(entry.kind, body),
            {body.value("tokens", std::int64_t{0}), body.value("ms", std::int64_t{0})}};
  } catch (const Json::exception& error) {
    throw Error(Fault::corrupt, "a \"" + entry.kind + "\" record of step " + std::to_string(entry.step) +
                                    " cannot be read: " + error.what());
  }
}

std::string summary_of(const Event& event) { return one_line(std::visit(Summary{}, event), 400); }

}  // namespace tercet::agent
