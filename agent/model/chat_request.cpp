#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "model/chat_wire.h"

namespace tercet::agent {
namespace {

// A server that holds a model to a schema makes it write the properties in their order.
using OrderedJson = nlohmann::ordered_json;

OrderedJson parse_schema(const std::string& text, const std::string& owner) {
  OrderedJson schema = OrderedJson::parse(text, nullptr, false);
  if (!schema.is_object()) throw Error(Fault::invalid, "the schema of " + owner + " is not a JSON object");
  return schema;
}

// Some chat templates accept only ids of nine letters and digits. Counting also keeps a run's id out of the prompt.
class CallNumbers {
 public:
  std::string operator()(const std::string& id) {
    const std::string number = std::to_string(numbers_.try_emplace(id, numbers_.size() + 1).first->second);
    return "c" + std::string(8 - std::min<std::size_t>(number.size(), 8), '0') + number;
  }

 private:
  std::map<std::string, std::size_t> numbers_;
};

// Servers parse past arguments to fill their template, and refuse the whole request if a model once garbled them.
std::string presentable(const std::string& arguments) {
  const std::size_t start = arguments.find_first_not_of(" \t\r\n");
  return start != std::string::npos && arguments[start] == '{' && OrderedJson::accept(arguments) ? arguments : "{}";
}

OrderedJson encode_message(const Message& message, CallNumbers& number) {
  static constexpr std::array kRoles{"system", "user", "assistant", "tool"};
  OrderedJson encoded{{"role", kRoles.at(static_cast<std::size_t>(message.role))}, {"content", message.content}};
  if (message.role == Role::tool) encoded["tool_call_id"] = number(message.call_id);
  for (const ToolCall& call : message.calls)
    encoded["tool_calls"].push_back({{"id", number(call.id)},
                                     {"type", "function"},
                                     {"function", {{"name", call.name}, {"arguments", presentable(call.arguments)}}}});
  return encoded;
}

OrderedJson encode_tool(const ToolDescription& tool) {
  OrderedJson parameters = parse_schema(tool.schema.empty() ? "{}" : tool.schema, "the tool \"" + tool.name + "\"");
  // MCP lets a tool without arguments leave these out, but OpenAI's API does not.
  parameters.emplace("type", "object");
  parameters.emplace("properties", OrderedJson::object());
  return {{"type", "function"},
          {"function", {{"name", tool.name}, {"description", tool.description}, {"parameters", parameters}}}};
}

}  // namespace

std::string model_endpoint(const std::string& url, std::string_view path) {
  const std::size_t query = std::min(url.find('?'), url.size());
  std::string_view base = std::string_view(url).substr(0, query);
  while (base.ends_with('/')) base.remove_suffix(1);
  constexpr std::string_view kChat = "/chat/completions";
  const bool has_path = base.find('/', base.find("://") + 3) != std::string_view::npos;
  if (base.ends_with(kChat)) base.remove_suffix(kChat.size());
  return std::string(base) + (has_path ? "/" : "/v1/") + std::string(path) + url.substr(query);
}

std::string encode_chat_request(const ModelRequest& request, const ModelConfig& config, const std::string& model) {
  OrderedJson body{{"model", model},
                   {"messages", OrderedJson::array()},
                   {"max_tokens", config.reply_tokens},
                   {"temperature", config.temperature},
                   {"stream", config.stream}};
  if (config.stream) body["stream_options"] = {{"include_usage", true}};
  CallNumbers number;
  for (const Message& message : request.messages) body["messages"].push_back(encode_message(message, number));
  for (const ToolDescription& tool : request.tools) body["tools"].push_back(encode_tool(tool));
  if (!request.reply_schema.empty())
    body["response_format"] = {
        {"type", "json_schema"},
        {"json_schema", {{"name", "reply"}, {"schema", parse_schema(request.reply_schema, "the reply")}}}};
  return body.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

}  // namespace tercet::agent
