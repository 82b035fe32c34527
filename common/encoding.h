#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/text.h"

namespace tercet {

std::string lower_case(std::string_view text);
bool equal_in_any_case(std::string_view left, std::string_view right);
std::string_view trim_space(std::string_view text);
std::vector<std::string_view> split_text(std::string_view text, char separator);  // keeps empty pieces

std::string percent_encode(std::string_view text);
std::string percent_decode(std::string_view text);  // a % that starts no escape stands for itself
std::vector<std::pair<std::string, std::string>> parse_query(std::string_view query);

// Takes both alphabets, padded or not, as Protobuf's JSON form requires. Anything else is Fault::invalid.
std::string base64_decode(std::string_view text);

std::string rfc3339(std::chrono::system_clock::time_point time);  // in UTC, to the microsecond
std::optional<std::chrono::system_clock::time_point> parse_rfc3339(const std::string& text);

}  // namespace tercet
