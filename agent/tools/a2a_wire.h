#pragma once

#include <optional>
#include <string>

#include "common/json.h"
#include "loop/types.h"

// A2A 1.0's messages and tasks, in their JSON form.
namespace tercet::agent {

inline constexpr const char* kAgentCardPath = "/.well-known/agent-card.json";
// In a task's metadata: what it waits for is an operator's verdict on a call, which no model may give.
inline constexpr const char* kInDoubtField = "tercet/inDoubt";

Json text_message(const std::string& id, const char* role, const std::string& text);
// The parts of a message or an artifact. Data is given as JSON, and a file by its name.
std::string parts_text(const Json& holder);
// Nothing while the task is under way.
std::optional<ToolResult> task_result(const Json& task);

}  // namespace tercet::agent
