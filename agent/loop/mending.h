#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "loop/types.h"

// Slips of small models that have only one reading, put right without asking again. Nothing is ever made up: JSON
// that breaks off stays broken.
namespace tercet::agent {

inline constexpr int kMaxArgumentDepth = 24;

bool is_json_object(std::string_view text);

// Compact, with sorted keys, so that equal arguments are equal text. Blank is {}. Nothing if it is not an object.
std::optional<std::string> canonical_object(std::string_view text);

// The same, but through code fences, words around it, trailing commas, Python's spelling and a second encoding.
std::optional<std::string> mended_object(std::string_view text);

// Gives values the types that the schema asks for, where that loses nothing: "3" and 3, one item and a list of it.
std::string coerced_arguments(const std::string& schema, const std::string& arguments);

// The tool that a name stands for, whatever its case and separators.
const ToolDescription* tool_meant(std::string_view name, const std::vector<ToolDescription>& tools);

// The calls of a reply that consists of calls written as text.
std::vector<ToolCall> calls_in_text(std::string_view content, const std::vector<ToolDescription>& tools);

// From {"steps": [...]} or a list with numbers or bullets.
std::optional<std::vector<std::string>> plan_in_text(std::string_view content);

}  // namespace tercet::agent
