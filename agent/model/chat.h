// What is said to a model and what it answers, in the terms of OpenAI's chat completions.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"

namespace tercet::agent {

struct ChatToolCall {
  std::string id;  // the server's, which may be empty or repeat
  std::string name;
  std::string arguments;  // as the model wrote them, so not always JSON
  bool operator==(const ChatToolCall&) const = default;
};

enum class Role : std::uint8_t { system, user, assistant, tool };

struct ChatMessage {
  Role role = Role::user;
  std::string content;
  std::vector<ChatToolCall> tool_calls{};  // an assistant's
  std::string tool_call_id{};              // a tool's: the call that it answers
  bool operator==(const ChatMessage&) const = default;
};

struct ChatTool {
  std::string name;
  std::string description;
  std::string parameters;  // a JSON Schema, as text
};

enum class ToolChoice : std::uint8_t { automatic, required, none };

struct ChatRequest {
  std::vector<ChatMessage> messages;
  std::vector<ChatTool> tools{};
  ToolChoice tool_choice = ToolChoice::automatic;
  // A JSON Schema, as text, to which the server holds the reply. Properties are generated in the order written.
  std::string reply_schema{};
  std::optional<int> max_tokens{};
  std::optional<double> temperature{};
  std::optional<std::int64_t> seed{};
};

struct TokenUsage {
  std::int64_t prompt = 0;
  std::int64_t completion = 0;
};

enum class Finish : std::uint8_t { stop, tool_calls, length, filtered };

struct ChatReply {
  std::string content;
  std::vector<ChatToolCall> tool_calls;
  Finish finish = Finish::stop;
  std::optional<TokenUsage> usage;  // if the server counted
};

enum class ModelFailure : std::uint8_t {
  unreachable,       // no connection, a timeout, or a reply that broke off
  busy,              // 408, 409, 429 and 5xx: loading, overloaded or restarting
  context_overflow,  // a shorter prompt would do
  unparsed_output,   // the server could not read its own model's output; another sample may do
  rejected,          // a wrong key, model, path or request
  malformed,         // what came back is not a chat completion, or is too large
};

// Fault::unavailable if retryable, and otherwise Fault::invalid.
class ModelError : public Error {
 public:
  ModelError(ModelFailure failure, const std::string& message, std::optional<std::chrono::seconds> retry_after = {})
      : Error(is_retryable(failure) ? Fault::unavailable : Fault::invalid, message),
        failure_(failure),
        retry_after_(retry_after) {}

  ModelFailure failure() const { return failure_; }
  bool retryable() const { return is_retryable(failure_); }  // the same request may work later
  std::optional<std::chrono::seconds> retry_after() const { return retry_after_; }

 private:
  static bool is_retryable(ModelFailure failure) {
    return failure == ModelFailure::unreachable || failure == ModelFailure::busy;
  }

  ModelFailure failure_;
  std::optional<std::chrono::seconds> retry_after_;
};

}  // namespace tercet::agent
