#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the loop, the model and the tools say to one another. JSON travels as text, always valid UTF-8.
namespace tercet::agent {

enum class Role : std::uint8_t { system, user, assistant, tool };

struct ToolCall {
  std::string id;         // deterministic, and the call's idempotency key; a model's own ids are discarded
  std::string name;       // as the model sees it
  std::string arguments;  // a JSON object once checked; from a model, whatever it wrote
};

struct Message {
  Role role = Role::user;
  std::string content;
  std::vector<ToolCall> calls;  // an assistant's
  std::string call_id;          // the call that a tool's message answers
};

struct ToolDescription {
  std::string name;
  std::string description;
  std::string schema;  // JSON Schema of the arguments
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
  std::string content;  // the tool's text, or what went wrong
};

struct ModelRequest {
  std::vector<Message> messages;
  std::vector<ToolDescription> tools;
  std::string reply_schema;  // if set, the reply's content must match this JSON Schema
  std::string key;           // sent as Idempotency-Key
};

struct ModelReply {
  std::string content;
  std::vector<ToolCall> calls;
  bool truncated = false;          // it stopped at the limit on tokens
  std::int64_t prompt_tokens = 0;  // both 0 if the server does not say
  std::int64_t reply_tokens = 0;
};

}  // namespace tercet::agent
