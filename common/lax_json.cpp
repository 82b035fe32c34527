#include "common/lax_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/error.h"

namespace tercet {
namespace {

// Whether the text starts with the escape \uDX.., where X is one of `digits`.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  return text.size() >= 6 && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

std::size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"})
    if (text.starts_with(word)) return word.size();
  return 0;
}

std::string standard_json(std::string_view text) {
  std::string standard;
  for (bool quoted = false; !text.empty();) {
    std::size_t length = text[0] == '\\' ? 2 : 1;
    std::string_view replacement;
    if (starts_with_surrogate(text, "89abAB") && starts_with_surrogate(text.substr(6), "cdefCDEF")) {
      length = 12;
    } else if (starts_with_surrogate(text, "89abcdefABCDEF")) {
      length = 6;
      replacement = "\\ufffd";
    } else if (const std::size_t word = quoted ? 0 : non_finite_length(text); word > 0) {
      length = word;
      replacement = "null";
    }
    if (text[0] == '"') quoted = !quoted;
    standard += replacement.empty() ? text.substr(0, length) : replacement;
    text.remove_prefix(std::min(length, text.size()));
  }
  return parse_json(dump_json(std::move(standard))).get<std::string>();  // writing it replaces stray bytes
}

Json strict_json_or_null(std::string_view text, int max_depth) {
  try {
    return parse_json(text, max_depth);
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

Json lax_json_or_null(std::string_view text, int max_depth) {
  Json value = strict_json_or_null(text, max_depth);
  if (value.is_null()) value = strict_json_or_null(standard_json(text), max_depth);
  return value;
}

}  // namespace tercet
