#pragma once

#include <string>
#include <vector>

#include "common/json.h"

namespace tercet::agent {

// What is wrong with `value` under a JSON Schema (2020-12, and the older spellings that servers still emit), in words
// that a model can act on: `count: expected integer, got string "3"`. Empty if it is valid; at most eight otherwise.
// What cannot be decided here (a reference to another document, a pattern that looks ahead) is left to the tool.
std::vector<std::string> schema_violations(const Json& schema, const Json& value);

// The same for a call's arguments as text, which must be a JSON object: empty, or what to tell the model.
std::string argument_problems(const std::string& schema, const std::string& arguments);

}  // namespace tercet::agent
