#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "common/http.h"

namespace tercet {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 32;

// Fault::invalid, with the place, if it is not JSON or is nested too deeply.
Json parse_json(std::string_view text, int max_depth = kMaxJsonDepth);
// Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

std::string error_json(const HttpError& error);

}  // namespace tercet
