#pragma once

#include <string>
#include <vector>

#include "common/json.h"

namespace tercet::agent {

// What is wrong with `value` under a JSON Schema (2020-12, and the older spellings that servers still emit), in words
// that a model can act on: `count: expected integer, got string "3"`. Empty if it is valid; at most eight otherwise.
// Fault::invalid if the schema itself cannot be used, such as one that refers to another document.
std::vector<std::string> schema_violations(const Json& schema, const Json& value);

}  // namespace tercet::agent
