#include "tools/a2a_wire.h"

#include "common/encoding.h"
#include "tools/json_fields.h"

namespace tercet::agent {
namespace {

std::string part_text(const Json& part) {
  if (part.contains("text")) return text_of(part, "text");
  if (part.contains("data")) return dump_json(part["data"]);
  std::string note = "[file";
  for (const char* field : {"filename", "mediaType", "url"})
    if (part.contains(field)) note += ' ' + text_of(part, field);
  return note + ", not shown]";
}

std::string last_agent_words(const Json& task) {
  std::string words;
  for (const Json& message : list_of(task, "history"))
    if (text_of(message, "role") == "ROLE_AGENT") words = parts_text(message);
  return words;
}

}  // namespace

Json text_message(const std::string& id, const char* role, const std::string& text) {
  return {{"messageId", id}, {"role", role}, {"parts", Json::array({{{"text", text}}})}};
}

std::string parts_text(const Json& holder) {
  std::string text;
  bool in_text = false;  // a streamed answer is many pieces of one text
  for (const Json& part : list_of(holder, "parts")) {
    if (std::exchange(in_text, part.contains("text")) && in_text && holder.contains("artifactId"))
      text += part_text(part);
    else
      add_line(text, part_text(part));
  }
  return text;
}

std::optional<ToolResult> task_result(const Json& task) {
  const Json& status = field_of(task, "status");
  const std::string state = text_of(status, "state");
  const std::string remark = parts_text(field_of(status, "message"));
  if (state == "TASK_STATE_COMPLETED") {
    std::string text;
    for (const Json& artifact : list_of(task, "artifacts")) add_line(text, parts_text(artifact));
    if (text.empty()) text = remark;
    return ToolResult{Outcome::done, text.empty() ? last_agent_words(task) : text};
  }
  if (field_of(field_of(task, "metadata"), kInDoubtField) == true) return ToolResult{Outcome::in_doubt, remark};
  if (state == "TASK_STATE_INPUT_REQUIRED")
    return ToolResult{Outcome::done, "The agent asks: " + remark + "\nTo answer, call it again with reply_to = \"" +
                                         text_of(task, "id") + "\"."};
  for (const auto& [ended, words] : {std::pair{"TASK_STATE_FAILED", "the task failed"},
                                     {"TASK_STATE_CANCELED", "the task was cancelled"},
                                     {"TASK_STATE_REJECTED", "the task was rejected"},
                                     {"TASK_STATE_AUTH_REQUIRED", "the task needs an authorisation"}})
    if (state == ended) return ToolResult{Outcome::failed, words + (remark.empty() ? "" : ": " + remark)};
  return std::nullopt;
}

}  // namespace tercet::agent
