#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "loop/types.h"
#include "memory/store.h"

// The records of a run's log. Each holds only what is new, and a run's state is a fold over them.
namespace tercet::agent {

inline constexpr int kEventsVersion = 1;

struct Started {
  static constexpr std::string_view kKind = "started";
  int version = kEventsVersion;
  std::string task;
  std::string agent;
  std::string snapshot;  // the caller's machine
  std::vector<std::string> recalled;
};

struct Configured {
  static constexpr std::string_view kKind = "configured";
  std::string toml;
  std::string folder;
  std::string state;
};

struct Forked {
  static constexpr std::string_view kKind = "forked";
  std::string origin;
  std::string message;
};

// A reply that was sent back for repair.
struct Rejected {
  static constexpr std::string_view kKind = "rejected";
  std::string content;
  std::vector<ToolCall> calls;
  std::string problem;
};

struct Decided {
  static constexpr std::string_view kKind = "decided";
  std::string by;
  std::string content;
  std::vector<ToolCall> calls;
};

// Durable before the call is made. With no Returned or Unsent after it, the call is in doubt.
struct Calling {
  static constexpr std::string_view kKind = "calling";
  std::string id;
  std::string tool;
};

// The call had no effect, as its transport or a user says.
struct Unsent {
  static constexpr std::string_view kKind = "unsent";
  std::string id;
  std::string cause;
};

struct Returned {
  static constexpr std::string_view kKind = "result";
  std::string id;
  bool failed = false;
  std::string content;
  std::string snapshot;  // the machine after the call, if that changed it
  bool settled = false;  // by a user
  std::string fallback;  // why a delegate gave its fallback answer
};

// Replaces the items of the plan that are not yet done.
struct Planned {
  static constexpr std::string_view kKind = "planned";
  std::vector<std::string> items;
};

// The plan's current item is done.
struct Progressed {
  static constexpr std::string_view kKind = "progressed";
  std::string content;
};

struct Answered {
  static constexpr std::string_view kKind = "answered";
  std::string by;
  std::string answer;
  std::string reason;  // for a fallback
};

struct Stopped {
  static constexpr std::string_view kKind = "stopped";
  RunStatus status = RunStatus::failed;
  std::string reason;
};

struct Resumed {
  static constexpr std::string_view kKind = "resumed";
  RunStatus from = RunStatus::interrupted;
};

using Event = std::variant<Started, Configured, Forked, Rejected, Decided, Calling, Unsent, Returned, Planned,
                           Progressed, Answered, Stopped, Resumed>;

// What was used since the record before.
struct Spent {
  std::int64_t tokens = 0;
  std::int64_t milliseconds = 0;
};

struct LoggedEvent {
  Event event;
  Spent spent;
};

Entry encode_event(std::int64_t step, const Event& event, Spent spent);
// Fault::corrupt for a kind or a version that this release does not know.
LoggedEvent decode_event(const Entry& entry);

std::string summary_of(const Event& event);

std::string_view to_string(RunStatus status);

}  // namespace tercet::agent
