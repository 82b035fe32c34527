#pragma once

#include <optional>
#include <string>

#include "common/json.h"

// The keywords of JSON Schema that hold no other schema.
namespace tercet::agent {

// Each gives what is wrong, or nothing.
std::string type_problem(const Json& schema, const Json& value);
std::string choice_problem(const Json& schema, const Json& value);  // const and enum
std::string bound_problem(const Json& schema, const Json& value);   // a number's size, or anything else's length

// Nothing if RE2, which always takes linear time, cannot read the pattern.
std::optional<bool> matches_pattern(const std::string& pattern, const std::string& text);

std::string brief_json(const Json& value, std::size_t limit = 60);

}  // namespace tercet::agent
