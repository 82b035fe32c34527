#include "loop/constrained.h"

#include <map>
#include <nlohmann/json.hpp>

#include "common/json.h"
#include "loop/mending.h"
#include "loop/wording.h"

namespace tercet::agent {
namespace {

std::string json_string(const std::string& text) { return dump_json(Json(text)); }

std::string describe_tools(const std::vector<ToolDescription>& tools) {
  std::string text = "You have these tools:\n";
  for (const ToolDescription& tool : tools) {
    text += "- " + tool.name + ": " + tool.description + " Arguments: " + tool.schema + "\n";
  }
  return text + R"(To call one, reply {"tool": NAME, "arguments": {...}}. To finish, reply {"answer": TEXT}.)";
}

// Written as text, because a server fills properties in the schema's order and the name must come first.
std::string schema_of_replies(const std::vector<ToolDescription>& tools, bool must_call) {
  std::vector<std::string> choices;
  std::vector<std::string> definitions;
  for (const ToolDescription& tool : tools) {
    std::string arguments = tool.schema;
    if (arguments.find(R"("$ref")") != std::string::npos) {
      constexpr std::string_view kReference = R"("$ref":"#)";
      const std::string name = "tool" + std::to_string(choices.size());
      arguments = dump_json(Json::parse(arguments));
      for (std::size_t at = 0; (at = arguments.find(kReference, at)) != std::string::npos;) {
        at += kReference.size();
        arguments.insert(at, "/$defs/" + name);
      }
      definitions.push_back(json_string(name) + ":" + arguments);
    }
    choices.push_back(R"({"type":"object","properties":{"tool":{"const":)" + json_string(tool.name) +
                      R"(},"arguments":)" + arguments +
                      R"(},"required":["tool","arguments"],"additionalProperties":false})");
  }
  if (!must_call) {
    choices.emplace_back(
        R"({"type":"object","properties":{"answer":{"type":"string"}},"required":["answer"],"additionalProperties":false})");
  }
  return R"({"anyOf":[)" + joined(choices, ",") + "]" +
         (definitions.empty() ? "" : R"(,"$defs":{)" + joined(definitions, ",") + "}") + "}";
}

}  // namespace

ModelRequest constrained_request(const ModelRequest& request, bool must_call) {
  ModelRequest plain{.reply_schema = request.reply_schema, .key = request.key};
  // Many templates insist that roles alternate.
  const auto say = [&plain](Role role, const std::string& text) {
    if (!plain.messages.empty() && plain.messages.back().role == role) {
      plain.messages.back().content += "\n\n" + text;
    } else {
      plain.messages.push_back({.role = role, .content = text});
    }
  };
  if (!request.tools.empty()) {
    say(Role::system, describe_tools(request.tools));
    plain.reply_schema = schema_of_replies(request.tools, must_call);
  }
  std::map<std::string, std::string> tool_of_call;
  for (const Message& message : request.messages) {
    for (const ToolCall& call : message.calls) {
      tool_of_call[call.id] = call.name;
      say(Role::assistant, R"({"tool": )" + json_string(call.name) + R"(, "arguments": )" + call.arguments + "}");
    }
    if (message.role == Role::tool) {
      say(Role::user, "Result of " + tool_of_call[message.call_id] + ": " + message.content);
    } else if (message.calls.empty()) {
      say(message.role, message.content);
    }
  }
  return plain;
}

ModelReply unconstrained_reply(ModelReply reply) {
  const Json object = Json::parse(canonical_object(reply.content).value_or("{}"));
  if (object.contains("tool") && object["tool"].is_string()) {
    reply.calls.push_back(
        {.name = object["tool"].get<std::string>(), .arguments = dump_json(object.value("arguments", Json::object()))});
    reply.content.clear();
  } else if (object.contains("answer")) {
    reply.content = object["answer"].is_string() ? object["answer"].get<std::string>() : dump_json(object["answer"]);
  }
  return reply;
}

}  // namespace tercet::agent
