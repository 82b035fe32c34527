#include "tools/schema_scalars.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "tools/json_fields.h"

namespace tercet::agent {
namespace {

bool has_type(const Json& value, const Json& type) {
  if (type == "integer") return value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
  const bool known = type == "null" || type == "boolean" || type == "number" || type == "string" || type == "array" ||
                     type == "object";
  return !known || type == value.type_name();
}

bool is_multiple(const Json& value, const Json& unit) {
  const auto number = value.get<long double>();
  const auto step = unit.get<long double>();
  if (step <= 0 || std::fmod(number, step) == 0) return true;
  // 0.3 is meant as a multiple of 0.1, though neither has a binary form.
  const double quotient = value.get<double>() / unit.get<double>();
  return std::trunc(step) != step && std::abs(quotient - std::round(quotient)) <= 1e-15 * std::abs(quotient);
}

std::string number_problem(const Json& schema, const Json& value) {
  const auto number = value.get<long double>();
  for (const bool lower : {true, false}) {
    const Json& inclusive = field_of(schema, lower ? "minimum" : "maximum");
    const Json& exclusive = field_of(schema, lower ? "exclusiveMinimum" : "exclusiveMaximum");
    const Json& strict = exclusive == true ? inclusive : exclusive;  // draft 4 has a flag here
    const auto margin = [&](const Json& bound) { return (number - bound.get<long double>()) * (lower ? 1 : -1); };
    if (strict.is_number() && margin(strict) <= 0)
      return (lower ? "must be more than " : "must be less than ") + dump_json(strict);
    if (inclusive.is_number() && margin(inclusive) < 0)
      return (lower ? "must be at least " : "must be at most ") + dump_json(inclusive);
  }
  const Json& unit = field_of(schema, "multipleOf");
  return unit.is_number() && !is_multiple(value, unit) ? "must be a multiple of " + dump_json(unit) : "";
}

std::string length_problem(const Json& schema, const std::string& keyword, std::size_t length, const char* unit) {
  const Json& least = field_of(schema, "min" + keyword);
  const Json& most = field_of(schema, "max" + keyword);
  const bool lacking = least.is_number() && static_cast<double>(length) < least.get<double>();
  if (!lacking && (!most.is_number() || static_cast<double>(length) <= most.get<double>())) return "";
  return (lacking ? "must have at least " + dump_json(least) : "must have at most " + dump_json(most)) + ' ' + unit +
         ", and has " + std::to_string(length);
}

// ECMAScript's \uXXXX is RE2's \x{XXXX}, and its \s takes in Unicode's spaces.
std::string in_re2_syntax(const std::string& pattern) {
  constexpr std::string_view kSpaces = R"(\s\v\p{Z}\x{FEFF})";
  std::string translated;
  bool in_class = false;
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '\\') {
      in_class = pattern[at] == '[' || (in_class && pattern[at] != ']');
      translated += pattern[at];
    } else if (const std::string escape = pattern.substr(at++, 2); escape == "\\u") {
      translated += "\\x{" + pattern.substr(at + 1, 4) + '}';
      at += 4;
    } else if (escape == "\\s") {
      translated.append(in_class ? "" : "[").append(kSpaces).append(in_class ? "" : "]");
    } else {
      translated += escape;
    }
  }
  return translated;
}

}  // namespace

std::string brief_json(const Json& value, std::size_t limit) {
  const std::string text = dump_json(value);
  return text.size() <= limit ? text : as_utf8(text.substr(0, limit)) + "...";
}

std::string type_problem(const Json& schema, const Json& value) {
  const Json& types = field_of(schema, "type");  // iterating over one name gives that name
  if (types.empty() || (value.is_null() && field_of(schema, "nullable") == true)) return "";
  std::string expected;
  for (const Json& type : types) {
    if (has_type(value, type)) return "";
    expected += (expected.empty() ? "" : " or ") + type.get<std::string>();
  }
  return "expected " + expected + ", got " + value.type_name() + (value.is_null() ? "" : ' ' + brief_json(value));
}

std::string choice_problem(const Json& schema, const Json& value) {
  if (schema.contains("const") && schema["const"] != value) return "must be " + brief_json(schema["const"], 200);
  const Json& choices = field_of(schema, "enum");
  if (!choices.is_array() || std::ranges::count(list_of(schema, "enum"), value) > 0) return "";
  return "must be one of " + brief_json(choices, 400) + ", got " + brief_json(value);
}

std::string bound_problem(const Json& schema, const Json& value) {
  if (value.is_number()) return number_problem(schema, value);
  if (value.is_object()) return length_problem(schema, "Properties", value.size(), "properties");
  if (value.is_string()) {
    const auto starts_character = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
    const auto length = std::ranges::count_if(value.get_ref<const std::string&>(), starts_character);
    return length_problem(schema, "Length", length, "characters");
  }
  if (!value.is_array()) return "";
  if (field_of(schema, "uniqueItems") == true && std::set<Json>(value.begin(), value.end()).size() < value.size())
    return "must not hold the same item twice";
  return length_problem(schema, "Items", value.size(), "items");
}

std::optional<bool> matches_pattern(const std::string& pattern, const std::string& text) {
  const RE2 expression(in_re2_syntax(pattern), RE2::Quiet);
  return expression.ok() ? std::optional(RE2::PartialMatch(text, expression)) : std::nullopt;
}

}  // namespace tercet::agent
