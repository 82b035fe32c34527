#pragma once

#include <string>
#include <vector>

#include "common/json.h"

namespace tercet::agent {

// What is wrong with `value` under a JSON Schema (2020-12, and the older spellings that servers still emit), in words
// that a model can act on: `count: expected integer, got string "3"`. Empty if it is valid; at most eight otherwise.
// Fault::invalid if the schema itself cannot be used, such as one that refers to another document.
std::vector<std::string> schema_violations(const Json& schema, const Json& value);

// The same for a call's arguments as text, which must be a JSON object: empty, or what to tell the model. A schema
// that cannot be used is Fault::invalid here too, though Toolbox never describes a tool with one.
std::string argument_problems(const std::string& schema, const std::string& arguments);

}  // namespace tercet::agent
