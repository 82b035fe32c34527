#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "common/encoding.h"
#include "common/lax_json.h"
#include "model/chat_wire.h"

namespace tercet::agent {
namespace {

// Servers write null, leave a field out or give it an empty value, all to the same end.
const Json& field(const Json& object, const char* name) {
  static const Json kAbsent;
  const auto found = object.find(name);
  return found == object.end() ? kAbsent : *found;
}

std::string text_field(const Json& object, const char* name) {
  const Json& value = field(object, name);
  return value.is_string() ? value.get<std::string>() : "";
}

std::int64_t token_count(const Json& usage, const char* name) {
  const Json& value = field(usage, name);
  return value.is_number_integer() ? std::clamp<std::int64_t>(value.get<std::int64_t>(), 0, 1'000'000'000) : 0;
}

std::string message_text(const Json& message) {
  std::string text = text_field(message, "content") + text_field(message, "refusal");
  if (const Json& parts = field(message, "content"); parts.is_array())
    for (const Json& part : parts) text += text_field(part, "text");
  return text;
}

Json reply_json(std::string_view text) { return lax_json_or_null(text, kMaxJsonDepth); }

// Whether a piece begins other arguments than the whole ones that a call has. A mere repetition is no second call.
bool opens_another_call(const Json& function, const ToolCall& call) {
  const Json& given = field(function, "arguments");
  const std::string arguments = given.is_structured() ? dump_json(given) : text_field(function, "arguments");
  const bool repeated = text_field(function, "name") == call.name &&
                        (!arguments.starts_with('{') || call.arguments.starts_with(arguments));
  return !repeated && reply_json(call.arguments).is_object();
}

// One short line that is safe on a terminal.
std::string excerpt(std::string_view text) {
  std::size_t length = std::min<std::size_t>(text.size(), 400);
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
  std::string line(trim_space(text.substr(0, length)));
  std::ranges::replace_if(line, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; }, ' ');
  return length < text.size() ? line + "..." : line;
}

// No status means these two, so they are known by the words of llama.cpp, vLLM, SGLang, Ollama and OpenAI.
constexpr std::array kOverflowWords{"context_size",   "context size",   "context_length",
                                    "context length", "context window", "maximum model length"};
constexpr std::array kUnparsedWords{"failed to parse input", "error parsing tool call", "tool_use_failed",
                                    "invalid diff", "does not match the expected"};

ModelFailure sort_failure(std::int64_t status, const std::string& words) {
  const auto mentioned = [&](const char* phrase) { return words.find(phrase) != std::string::npos; };
  if (status == 408 || status == 409 || status == 429) return ModelFailure::busy;
  if (status == 413 || std::ranges::any_of(kOverflowWords, mentioned)) return ModelFailure::context_overflow;
  if (std::ranges::any_of(kUnparsedWords, mentioned)) return ModelFailure::unparsed_output;
  if (mentioned("jinja")) return ModelFailure::rejected;  // a chat template's complaint, sent as 500
  return status == 0 || (status >= 500 && status != 501) ? ModelFailure::busy : ModelFailure::rejected;
}

}  // namespace

ModelError chat_error(int status, std::string_view body, std::string_view retry_after) {
  const Json document = reply_json(body);
  const Json& error = field(document, "error").is_object() ? field(document, "error") : document;
  std::string cause = text_field(error, "message");
  for (const char* other : {"error", "detail"})
    if (cause.empty()) cause = text_field(document, other);
  cause = excerpt(cause.empty() ? body : cause);

  const Json& code = field(error, "code");
  const ModelFailure failure =
      sort_failure(status == 0 && code.is_number_integer() ? code.get<std::int64_t>() : status,
                   lower_case(cause + ' ' + text_field(error, "type") + ' ' + text_field(error, "code")));
  std::optional<std::chrono::seconds> wait;
  if (const auto seconds = parse_integer(trim_space(retry_after))) wait = std::chrono::seconds(*seconds);
  return {failure,
          (status == 0 ? "failed while answering" : "answered " + std::to_string(status)) +
              (cause.empty() ? "" : ": " + cause),
          wait};
}

std::string ReplyAssembler::add(std::string_view json) {
  const Json document = reply_json(json);
  if (!field(document, "error").is_null() || field(document, "object") == "error") throw chat_error(0, json);
  const Json& choices = field(document, "choices");
  if (!document.is_object() || !(choices.is_array() || choices.is_null()))
    throw ModelError(ModelFailure::malformed, "sent something that is not a chat completion: " + excerpt(json));
  if (const Json& usage = field(document, "usage"); usage.is_object()) {
    reply_.prompt_tokens = token_count(usage, "prompt_tokens");
    reply_.reply_tokens = token_count(usage, "completion_tokens");
  }
  return choices.empty() ? "" : add_choice(choices.front());
}

std::string ReplyAssembler::add_choice(const Json& choice) {
  const std::string reason = text_field(choice, "finish_reason");
  if (reason == "error" || reason == "abort") throw ModelError(ModelFailure::busy, "gave up its reply");
  if (reason == "content_filter") throw ModelError(ModelFailure::rejected, "withheld its reply (content_filter)");
  done_ |= !reason.empty();
  reply_.truncated |= reason == "length";

  const bool whole = !field(choice, "delta").is_object();
  const Json& message = field(choice, whole ? "message" : "delta");
  answered_ |= message.is_object();
  if (const Json& pieces = field(message, "tool_calls"); pieces.is_array()) {
    for (const Json& piece : pieces) {
      ToolCall& call = call_for(piece, whole);
      const Json& function = field(piece, "function");
      if (const std::string name = text_field(function, "name"); name != call.name) call.name += name;
      const Json& arguments = field(function, "arguments");
      call.arguments += arguments.is_structured() ? dump_json(arguments) : text_field(function, "arguments");
    }
  }
  std::string text = message_text(message);
  reply_.content += text;
  return text;
}

// Pieces of one call share an index. Some servers give none, or give every call index 0: a name under a new id, or
// after whole arguments, then starts the next call.
ToolCall& ReplyAssembler::call_for(const Json& piece, bool whole) {
  const Json& number = field(piece, "index");
  const auto index = number.is_number_integer() ? std::optional(number.get<std::int64_t>()) : std::nullopt;
  const std::string id = text_field(piece, "id");
  const bool named = !text_field(field(piece, "function"), "name").empty();
  for (std::size_t at = reply_.calls.size(); !whole && at-- > 0;) {
    if (index && call_indices_[at] != index) continue;
    ToolCall& call = reply_.calls[at];
    if (!named || call.name.empty()) return call;
    if (id.empty() ? !index || opens_another_call(field(piece, "function"), call) : id != call.id) break;
    return call;
  }
  if (reply_.calls.size() == kMaxCallsInReply)
    throw ModelError(ModelFailure::malformed, "made over " + std::to_string(kMaxCallsInReply) + " calls in one reply");
  call_indices_.push_back(index);
  return reply_.calls.emplace_back(ToolCall{.id = id});
}

ModelReply ReplyAssembler::finish() && {
  if (!done_) throw ModelError(ModelFailure::unreachable, "broke off its reply");
  if (!answered_) throw ModelError(ModelFailure::malformed, "sent a completion that has no message");
  for (ToolCall& call : reply_.calls)
    if (call.arguments.empty() && !reply_.truncated) call.arguments = "{}";
  return std::move(reply_);
}

}  // namespace tercet::agent
