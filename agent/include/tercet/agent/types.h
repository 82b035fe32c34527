#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

// JSON travels as text, and all text is UTF-8.
namespace tercet::agent {

enum class Role : std::uint8_t { system, user, assistant, tool };

struct ToolCall {
  std::string id{};         // deterministic, and the call's idempotency key; a model's own ids are discarded
  std::string name{};       // as the model sees it
  std::string arguments{};  // a JSON object once checked; from a model, whatever it wrote
};

struct Message {
  Role role = Role::user;
  std::string content{};
  std::vector<ToolCall> calls{};  // an assistant's
  std::string call_id{};          // the call that a tool's message answers
};

struct ToolDescription {
  std::string name{};
  std::string description{};
  std::string schema{};  // JSON Schema of the arguments
  bool idempotent = false;
};

enum class Outcome : std::uint8_t {
  done,
  failed,    // the tool answered with an error, which the model should see
  not_sent,  // the call cannot have reached the tool, so it is safe to make again
  in_doubt,  // the call may have had its effect: the tool died, hung up or ran out of time
};

struct ToolResult {
  Outcome outcome = Outcome::done;
  std::string content{};  // the tool's text, or what went wrong
};

struct ModelRequest {
  std::vector<Message> messages{};
  std::vector<ToolDescription> tools{};
  std::string reply_schema{};  // if set, the reply's content must match this JSON Schema
  std::string key{};           // sent as Idempotency-Key
};

struct ModelReply {
  std::string content{};
  std::vector<ToolCall> calls{};
  bool truncated = false;          // it stopped at the limit on tokens
  std::int64_t prompt_tokens = 0;  // both 0 if the server does not say
  std::int64_t reply_tokens = 0;
};

using ToolFunction = std::function<ToolResult(const ToolCall&)>;
using ModelFunction = std::function<ModelReply(const ModelRequest&)>;

// Only `done` is final: a run in any other state can be resumed.
enum class RunStatus : std::uint8_t {
  running,
  done,
  in_doubt,     // a call may have had its effect, and its tool is not idempotent
  waiting,      // for a link that it cannot do without
  gave_up,      // a budget ran out, or no answer could be trusted
  interrupted,  // it was asked to stop, or its process died
  failed,       // an error that a retry alone will not mend
};

// What a user found out about a call in doubt.
struct Settlement {
  enum class Verdict : std::uint8_t { done, failed, retry };
  Verdict verdict = Verdict::retry;
  std::string result{};  // what the model is told, for `done` and `failed`
};

// A record of the log, once it is durable. The kind "notice" is a remark that is not logged.
struct RunEvent {
  std::string run{};
  std::int64_t step = 0;
  std::string kind{};
  std::string summary{};
};

struct RunOptions {
  std::string id{};  // for a new run. If it names a run that exists, that one is resumed.
  std::optional<Settlement> settlement{};
  std::stop_token stop{};
  std::function<void(const RunEvent&)> on_event{};
  std::function<void(std::string_view piece)> on_text{};  // the model's words as they arrive
};

struct RunReport {
  std::string run{};
  RunStatus status = RunStatus::running;
  std::string answer{};
  bool fallback = false;  // the answer is the configuration's, because the model's could not be trusted
  std::string reason{};   // why it is not done, or why the fallback was used
  std::optional<ToolCall> call_in_doubt{};
  std::int64_t steps = 0;
  std::int64_t tokens = 0;
};

}  // namespace tercet::agent
