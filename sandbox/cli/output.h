#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/json.h"

namespace tercet::sandbox {

void print_json(const Json& value);
void print_line(std::string_view line);
// Control characters become '?', so that a guest's or another user's text cannot drive the terminal.
std::string printable(std::string_view text);
void print_table(const std::vector<std::vector<std::string>>& rows);
// On standard error, as {"error"} if `json` is set.
void print_failure(std::string_view message, bool json);

}  // namespace tercet::sandbox
