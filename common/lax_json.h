#pragma once

#include <string_view>

#include "common/json.h"

namespace tercet {

// For a peer's answer, which cannot be asked for again. Takes what JavaScript's and Python's encoders write beyond the
// standard: half of a surrogate pair, or a byte that is not UTF-8, becomes U+FFFD, and NaN or Infinity becomes null.
Json lax_json_or_null(std::string_view text, int max_depth);

}  // namespace tercet
